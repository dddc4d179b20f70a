"""The settings for training a found architecture."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

from bayesnas.runs.settings import Command
from bayesnas.settings import Cutout, Network, Training, setting, with_default
from bayesnas.train.recipes import recipe
from bayesnas.uncertainty.settings import Calibrated


@dataclass
class TrainSettings(Training):
    """`network` overrides the depth and width that the architecture was searched for."""

    # Until `following` has filled them in, None stands for the published recipe's value.
    epochs: int | None = with_default(Training, "epochs", None)  # type: ignore[assignment]
    lr: float | None = with_default(Training, "lr", None)  # type: ignore[assignment]
    weight_decay: float | None = with_default(Training, "weight_decay", None)  # type: ignore[assignment]
    lr_decay: float | None = setting(
        None, "multiplies lr after each epoch; 0 for the cosine", least=0, most=1
    )
    network: Network = field(default_factory=Network)
    drop_path: float | None = setting(
        None, "the chance of dropping a path, at the end", least=0, below=1
    )
    auxiliary: float | None = setting(None, "the weight of the auxiliary head's loss", least=0)
    last_norm: bool = setting(True, "end a DARTS network with a norm that has no parameters")
    whiten: bool | None = setting(
        None, "for cells, whitened steps for SGD's; else for fewer epochs than the recipe's"
    )
    smoothing: float | None = setting(None, "label smoothing", least=0, below=1)

    def following(self, of_space: dict[str, Any], dataset: str | None) -> Self:
        usual = recipe(of_space, dataset)
        shorter = self.epochs is not None and self.epochs < usual["epochs"]
        return self.filled(usual | {"whiten": shorter})

    def filled(self, usual: Mapping[str, Any]) -> Self:
        unset = {item.name for item in fields(self)} - self.given().keys()
        return replace(self, **{name: usual[name] for name in unset & usual.keys()})


@dataclass
class TrainCommand(Calibrated, Cutout, TrainSettings, Command):
    """Train the network of an architecture.json, by default on the data it was searched on.

    A training setting that is null follows the published recipe for the space and the data.
    """

    ONLY_CLASSES = False  # until the architecture is known

    batch_size: int | None = with_default(Command, "batch_size", None)  # type: ignore[assignment]
    arch: str | None = setting(None, "an architecture.json, a search's folder, or a Genotype file")
