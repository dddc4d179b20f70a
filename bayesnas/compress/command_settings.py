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
    name: str | None = setting(None, "a timm or torchvision name, an import path, or a run folder")
    weights: str | None = setting(None, "a state dict, as .safetensors or from torch.save")
    pretrained: bool = setting(True, "without model.weights, fetch timm's or torchvision's")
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

    batch_size: int = with_default(Command, "batch_size", 128)
    dense: Dense = field(default_factory=lambda: Dense(epochs=None))
    model: Model = field(default_factory=Model)
