"""What `gated_sum` adds up."""

from typing import NamedTuple

from torch import Tensor, nn


class Step(NamedTuple):
    """`norm(pointwise(depthwise(relu(x))))`, or `norm(x)` if there is no convolution.

    The convolutions have no bias. `depthwise` is optional, square, odd and padded to keep the
    size; `pointwise` is 1x1 at stride 1. Only a branch's sole step may lack a convolution,
    and only its last a norm.
    """

    norm: nn.BatchNorm2d | None
    pointwise: nn.Conv2d | None = None
    depthwise: nn.Conv2d | None = None

    def weights(self) -> list[Tensor]:
        convs = [conv.weight for conv in (self.pointwise, self.depthwise) if conv is not None]
        norm = self.norm
        return [*convs, norm.weight, norm.bias] if norm is not None and norm.affine else convs

    @property
    def affine(self) -> bool:
        return self.norm is not None and self.norm.affine


class Branch(NamedTuple):
    """An input and the steps that it goes through; with none, it passes unchanged."""

    input: Tensor
    steps: tuple[Step, ...] = ()

    @property
    def norm(self) -> nn.BatchNorm2d | None:
        return self.steps[-1].norm if self.steps else None

    @property
    def convolves(self) -> bool:
        return bool(self.steps) and self.steps[0].pointwise is not None
