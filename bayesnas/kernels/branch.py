"""What `gated_sum` adds up."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor, nn


class Step(NamedTuple):
    """`norm(pointwise(depthwise(relu(x))))`, or `norm(x)` if there is no convolution.

    The convolutions have no bias. `depthwise` is optional, square, odd and padded to keep the
    size; `pointwise` is 1x1 at stride 1. Only a branch's sole step may lack a convolution,
    and only its last a norm.

    The CPU kernels also take a step without `pointwise` or without the `relu`, a lone `pointwise`
    with any odd kernel and stride, and layers for 1-D signals, which they see as images of one row.
    """

    norm: nn.BatchNorm2d | None
    pointwise: nn.Conv2d | None = None
    depthwise: nn.Conv2d | None = None
    relu: bool = True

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
        return bool(self.steps) and bool(self.steps[0].pointwise or self.steps[0].depthwise)


def check_shapes(
    branches: Sequence[Branch], shapes: Sequence[Sequence[int]], gates: Tensor
) -> None:
    """`shapes` are those of the branches' results. No kernel checks bounds, so none broadcasts."""
    shape = shapes[0]
    if any(other != shape for other in shapes):
        raise ValueError(f"Branches differ in shape: {[tuple(other) for other in shapes]}")
    if any(b.norm is not None and b.norm.num_features != shape[1] for b in branches):
        raise ValueError(f"A branch's norm does not have its {shape[1]} channels")
    if gates.shape not in ((1, len(shapes)), (shape[0], len(shapes))):
        raise ValueError(f"Gates of shape {tuple(gates.shape)} do not fit {len(shapes)} branches")
