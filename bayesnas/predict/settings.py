"""The settings for using a finished run."""

from dataclasses import dataclass
from typing import Any

from bayesnas.errors import UserError
from bayesnas.runs.settings import Command
from bayesnas.settings import Training, setting, with_default


@dataclass
class PredictCommand(Command):
    """Score a finished run, by default on its own test split, or predict for files."""

    ONLY_CLASSES = False

    out: str | None = setting(None, "a new file, JSON or CSV; for masks, a new folder")
    run: str | None = setting(None, "the folder of a train or compress run, or its model.pt2")
    files: Any = setting(None, "images, their folders, .npz, .mat, CSV or text: one or a [list]")
    split: str = setting("test", "what to score", choices=("train", "validation", "test"))
    posterior: bool = setting(False, "average the probabilities over the run's posterior")
    tokens: int = setting(32, "the most that a language model adds to a line", least=1)
    device: str = with_default(Training, "device", "auto")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.files is not None and (self.dataset.name or self.dataset.path):
            raise UserError("files= predicts and dataset= scores: drop one.")
