"""The settings of a compression."""

from dataclasses import dataclass, field

from bayesnas.deploy.formats import QUANTIZATIONS, check_onnx_settings
from bayesnas.errors import UserError
from bayesnas.settings import Checked, Pruning, setting, with_default

DEFAULT_MACS = 0.5
USUAL_MULTIPLE = 8


@dataclass
class Priors(Checked):
    """Groupings of the weights, by type of layer; several are fused. Else gates have the prior."""

    PREFIX = "prior."

    conv: list[str] | None = setting(None, "with lambda: groupings, such as [shape,filter]")
    linear: list[str] | None = setting(None, "with lambda: some of [row,column,single]")
    threshold: float | None = setting(
        None, "the variance at which a group goes; else that of zero entropy", above=0
    )


@dataclass
class Dense(Checked):
    """Training before compression."""

    PREFIX = "dense."

    epochs: int | None = setting(0, "for a model without weights; else as many as epochs", least=0)
    lr: float = setting(0.05, "its peak learning rate", above=0)
    noise: float = setting(0.0, "its gates' deviation, a Gaussian dropout", least=0)


@dataclass
class CompressSettings(Pruning):
    """`epochs` cover pruning and fine-tuning. The default budget is half the MACs."""

    epochs: int | None = setting(  # type: ignore[assignment]
        None, "passes over the data; 0 only cuts and repairs; else about 10", least=0
    )
    cycles: int | None = setting(  # type: ignore[assignment]
        None,
        "rounds of measuring and cutting; else 1 to 10, more for deep cuts and long runs",
        least=1,
        most=10_000,
    )
    curvature_samples: int | None = setting(  # type: ignore[assignment]
        None,
        "samples for each measurement; else 256 to 512, or up to 2,048 without training",
        least=1,
    )
    lr: float = with_default(Pruning, "lr", 0.02)
    weight_decay: float = with_default(Pruning, "weight_decay", 5e-4)
    warmup: float = with_default(Pruning, "warmup", 0.0)
    gate_lr: float = with_default(Pruning, "gate_lr", 0.0)
    finetune: float = setting(0.7, "the share of training after the last cycle", least=0, most=1)
    whiten: bool = setting(True, "under a budget, whiten each layer's steps; else plain SGD")
    distil: float = setting(0.9, "the dense model's share of the targets", least=0, most=1)
    softening: float = setting(4.0, "divides the logits for distillation and curvature", least=1)
    noise: float = setting(0.0, "the gates' deviation in training, a Gaussian dropout", least=0)
    multiple: int | None = setting(
        None, "wider layers are rounded to multiples of it; else 8, or measured for onnx", least=1
    )
    uniform: bool = setting(False, "keep repeated blocks alike, and a Hugging Face config true")
    sizes: list[float] = setting([], "also keep the network at these fractions of the dense MACs")
    onnx: bool = setting(False, "aim at onnxruntime's speed; a command also writes model.onnx")
    quantize: str | None = setting(None, "with onnx, its precision", choices=QUANTIZATIONS)
    prior: Priors = field(default_factory=Priors)
    dense: Dense = field(default_factory=Dense)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not all(0 < size < 1 for size in self.sizes):
            raise UserError(f"sizes={self.sizes} is out of range: give fractions between 0 and 1.")
        check_onnx_settings(self.onnx, self.quantize)
        if self.lambda_ is not None and self.epochs == 0:
            raise UserError("lambda acts through training: set epochs above 0, or give a budget.")
        if self.prior.given() and self.lambda_ is None:
            raise UserError("Priors on weights have a fixed penalty: set lambda, and no budget.")
        if self.lambda_ is not None and not (self.prior.conv or self.prior.linear):
            raise UserError("lambda weighs priors on weights: set prior.conv or prior.linear too.")
