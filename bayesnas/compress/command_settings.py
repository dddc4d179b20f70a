"""The settings that the compress command has beyond those of the Python function."""

from dataclasses import dataclass, field
from typing import Any

from bayesnas.compress.settings import CompressSettings, Dense, Priors
from bayesnas.runs.settings import Command
from bayesnas.settings import Checked, Cutout, setting, with_default
from bayesnas.uncertainty.settings import Calibrated


@dataclass
class Model(Checked):
    """Which network, and its weights."""

    PREFIX = "model."

    kind: str = setting("resnet18", "set by model=NAME")
    name: str | None = setting(
        None, "its name in timm, torchvision or the Hub; an import path; a folder"
    )
    weights: str | None = setting(None, "a state dict, as .safetensors or from torch.save")
    pretrained: bool = setting(True, "without model.weights, fetch the library's")
    arguments: dict[str, Any] | None = setting(None, "keywords for its builder, as '{depth: 3}'")
    mean: list[float] | None = setting(None, "subtracted from each channel; else its usual one")
    std: list[float] | None = setting(None, "divides each channel; else its usual one")
    quick_samples: int = setting(2000, "training samples under preset=quick", least=2)
    published: Priors = field(
        default_factory=lambda: Priors(["shape", "filter"], ["row", "column"])
    )


@dataclass
class CompressCommand(Calibrated, Cutout, CompressSettings, Command):
    """Make a model smaller, by default to half its MACs. model= takes package.module:name too."""

    ONLY_CLASSES = False

    loss: str = setting(
        "cross_entropy",
        "for classes, values or several labels",
        choices=("cross_entropy", "mse", "bce"),
    )
    batch_size: int = with_default(Command, "batch_size", 128)
    dense: Dense = field(default_factory=lambda: Dense(epochs=None))
    model: Model = field(default_factory=Model)
