"""The settings that all commands on a data set share."""

from dataclasses import dataclass, field

from bayesnas.data.settings import Data
from bayesnas.errors import UserError
from bayesnas.settings import Checked, setting


@dataclass
class Command(Checked):
    """What a command needs beyond its pipeline's Python function."""

    ONLY_CLASSES = True

    dataset: Data = field(default_factory=Data)
    batch_size: int = setting(64, "samples a step, over all devices", least=2)
    data_root: str | None = setting(None, "where data lie; else $BAYESNAS_DATA, else the cache")
    out: str | None = setting(None, "the run folder; else one under runs/ named for the settings")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.ONLY_CLASSES:
            self.check_classifies_images()

    def check_classifies_images(self) -> None:
        if (loss := getattr(self, "loss", "cross_entropy")) != "cross_entropy":
            raise UserError(
                f"loss={loss} is for the Python API, space=blocks and bayesnas.compress: here "
                "cells only classify."
            )
        if self.dataset.name in ("text", "masks", "table"):
            raise UserError(
                f"dataset={self.dataset.name} is for bayesnas.compress, and tables are for "
                "space=blocks too: cells only classify images."
            )
