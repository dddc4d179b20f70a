"""The two small modules that express what slicing cannot."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn


class Select(nn.Module):
    """Picks the input features that a linear layer still reads. It runs as that layer's hook."""

    index: Tensor

    def __init__(self, index: Tensor) -> None:
        super().__init__()
        self.register_buffer("index", index)

    def forward(self, x: Tensor) -> Tensor:
        return x.index_select(-1, self.index)

    def before(self, layer: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
        return self.forward(args[0])

    def extra_repr(self) -> str:
        return f"{len(self.index)} features"


class Constant(nn.Module):
    """Stands where a module of a removed branch was, and returns `value`.

    It has its input's length along the axes that it `follows`. With `results`, it is the first of a
    tuple of that length.
    """

    value: Tensor

    def __init__(self, shape: Sequence[int], follows: Sequence[int], results: int | None) -> None:
        super().__init__()
        self.follows, self.results = tuple(follows), results
        self.register_buffer("value", torch.zeros(*shape))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        x = next(given for given in (*args, *kwargs.values()) if isinstance(given, Tensor))
        sizes = [x.shape[axis] if axis in self.follows else -1 for axis in range(self.value.dim())]
        result = self.value.expand(sizes).clone()  # what comes next may work in place
        return result if self.results is None else (result, *[None] * (self.results - 1))

    def extra_repr(self) -> str:
        return str(list(self.value.shape))
