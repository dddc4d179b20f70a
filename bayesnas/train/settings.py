"""The settings for training a found architecture. The defaults are DARTS's recipe for CIFAR-10."""

from dataclasses import dataclass, field

from bayesnas.settings import Command, Network, Training, setting, with_default


@dataclass
class TrainSettings(Training):
    """`network` overrides the depth and width that the architecture was searched for."""

    epochs: int = with_default(Training, "epochs", 600)
    network: Network = field(default_factory=Network)
    drop_path: float = setting(0.2, "the chance of dropping a path, at the end", least=0, below=1)
    auxiliary: float = setting(0.4, "the weight of the auxiliary head's loss", least=0)


@dataclass
class TrainCommand(TrainSettings, Command):
    """Train the network of an architecture.json, by default on the data it was searched on."""

    batch_size: int = with_default(Command, "batch_size", 128)
    arch: str | None = setting(None, "an architecture.json, or the run folder of a search")
    cutout: float | None = setting(
        None, "the hole's side over the image's; else 0.5 for photos", least=0, most=1
    )
