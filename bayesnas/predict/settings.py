"""The settings for using a finished run."""

from dataclasses import dataclass
from typing import Any

from bayesnas.errors import UserError
from bayesnas.runs.settings import Command
from bayesnas.settings import Training, setting, with_default


@dataclass
class PredictCommand(Command):
    """Score a finished run, by default on its own test split, or name the classes of files."""

    out: str | None = setting(None, "a new file: JSON for scores, CSV for predictions")
    run: str | None = setting(None, "the folder of a train or compress run, or its model.pt2")
    files: Any = setting(None, "images, folders of them, .npz or ECG .mat files: one or a [list]")
    split: str = setting("test", "what to score", choices=("train", "validation", "test"))
    posterior: bool = setting(False, "average the probabilities over the run's posterior")
    device: str = with_default(Training, "device", "auto")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.files is not None and (self.dataset.name or self.dataset.path):
            raise UserError("files= predicts and dataset= scores: drop one.")
