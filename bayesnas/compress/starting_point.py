"""What a compression command starts from."""

from dataclasses import dataclass, field
from typing import Any

from torch import nn

from bayesnas.data.dataset import Dataset


@dataclass(frozen=True)
class StartingPoint:
    """The dense model, on the CPU, and the data as it takes them."""

    model: nn.Module
    dataset: Dataset
    loss: str | None  # None for the model's own
    dense_epochs: int | None  # of training before compression; None for as many as follow it
    as_given: bool  # whether the dense model stays one that the user has already
    facts: dict[str, str] = field(default_factory=dict)  # for the summary
    preprocessor: Any = None  # a Hugging Face model's tokenizer or image processor
