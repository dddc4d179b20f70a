"""The candidate operations of the built-in spaces, as branches of a `gated_sum`."""

from collections.abc import Callable
from functools import cached_property, partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from bayesnas.kernels.branch import Branch, Step
from bayesnas.kernels.gated_sum import gated_sum
from bayesnas.kernels.pool import even_and_odd, pool


class State:
    """A node's value, and the weightless results that all edges leaving it share."""

    def __init__(self, value: Tensor) -> None:
        self.value = value
        self._pooled: dict[tuple[str, int], Tensor] = {}

    @cached_property
    def activated(self) -> Tensor:
        return self.value.relu()

    def pooled(self, kind: str, stride: int) -> Tensor:
        if (kind, stride) not in self._pooled:
            self._pooled[kind, stride] = pool(self.value, kind, stride)
        return self._pooled[kind, stride]


class Operation(nn.Module):
    """Called on a state, it says what to compute, so that a node can fuse all its branches."""

    def forward(self, state: State) -> Branch:
        raise NotImplementedError


class Projection(Operation):
    """ReLU, an optional depthwise convolution, a 1x1 convolution and a norm.

    Here and below, there is no norm where `affine` is None.
    """

    def __init__(
        self, inputs: int, outputs: int, affine: bool | None, depthwise: nn.Conv2d | None = None
    ) -> None:
        super().__init__()
        self.depthwise = depthwise
        self.pointwise = nn.Conv2d(inputs, outputs, 1, bias=False)
        self.norm = _norm(outputs, affine)

    @property
    def step(self) -> Step:
        return Step(self.norm, self.pointwise, self.depthwise)

    def forward(self, state: State) -> Branch:
        return Branch(state.value, (self.step,))


class Convolution(Operation):
    """ReLU, a convolution that keeps the size at stride 1, and a norm."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        affine: bool | None,
        *,
        kernel: int,
        stride: int = 1,
        groups: int = 1,
        relu: bool = True,
    ) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, 1, groups, bias=False)
        self.norm, self.relu = _norm(outputs, affine), relu

    def forward(self, state: State) -> Branch:
        return Branch(self.conv(state.activated if self.relu else state.value), (Step(self.norm),))


class Normalised(Operation):
    """A norm, then another operation."""

    def __init__(self, channels: int, operation: Operation) -> None:
        super().__init__()
        self.norm, self.operation = nn.BatchNorm2d(channels), operation

    def forward(self, state: State) -> Branch:
        return self.operation(State(gated_sum([Branch(state.value, (Step(self.norm),))])))


class Separable(Operation):
    def __init__(
        self, channels: int, stride: int, affine: bool, *, kernel: int, dilation: int, repeats: int
    ) -> None:
        super().__init__()
        strides = [stride] + [1] * (repeats - 1)
        self.layers = nn.ModuleList(
            Projection(channels, channels, affine, depthwise(channels, kernel, step, dilation))
            for step in strides
        )

    def forward(self, state: State) -> Branch:
        return Branch(state.value, tuple(layer.step for layer in self.layers))  # type: ignore[misc]


class Pool(Operation):
    """A 3x3 pool. In a supernet a norm puts it on the scale of the other candidates."""

    def __init__(self, channels: int, stride: int, affine: bool, *, kind: str) -> None:
        super().__init__()
        self.kind, self.stride = kind, stride
        self.norm = None if affine else nn.BatchNorm2d(channels, affine=False)

    def forward(self, state: State) -> Branch:
        return Branch(state.pooled(self.kind, self.stride), (Step(self.norm),))

    def extra_repr(self) -> str:
        return f"{self.kind}, stride={self.stride}"


class Identity(Operation):
    def forward(self, state: State) -> Branch:
        return Branch(state.value)


class FactorisedReduction(Operation):
    """Halve the size by two 1x1 convolutions, on the even pixels and on the odd ones."""

    def __init__(self, inputs: int, outputs: int, affine: bool) -> None:
        super().__init__()
        self.even = nn.Conv2d(inputs, outputs - outputs // 2, 1, bias=False)
        self.odd = nn.Conv2d(inputs, outputs // 2, 1, bias=False)
        self.norm = nn.BatchNorm2d(outputs, affine=affine)

    def forward(self, state: State) -> Branch:
        x = state.value
        height, width = x.shape[2:]
        if height % 2 or width % 2:
            x = functional.pad(x, (0, width % 2, 0, height % 2))
        even, odd = even_and_odd(x)
        halves = self.even(even.relu()), self.odd(odd.relu())
        return Branch(torch.cat(halves, dim=1), (Step(self.norm),))


def apply(operation: nn.Module, x: Tensor) -> Tensor:
    """Run one operation on its own."""
    return gated_sum([operation(State(x))])


def depthwise(channels: int, kernel: int, stride: int = 1, dilation: int = 1) -> nn.Conv2d:
    padding = dilation * (kernel // 2)
    return nn.Conv2d(channels, channels, kernel, stride, padding, dilation, channels, bias=False)


def _norm(channels: int, affine: bool | None) -> nn.BatchNorm2d | None:
    return None if affine is None else nn.BatchNorm2d(channels, affine=affine)


def _full(channels: int, stride: int, affine: bool, *, kernel: int) -> Operation:
    if kernel > 1:
        return Convolution(channels, channels, affine, kernel=kernel, stride=stride)
    return (
        Projection(channels, channels, affine) if stride == 1 else _skip(channels, stride, affine)
    )


def _skip(channels: int, stride: int, affine: bool) -> Operation:
    return Identity() if stride == 1 else FactorisedReduction(channels, channels, affine)


# Each takes (channels, stride, affine). A supernet's norms are not affine, so that only the
# gates set an operation's scale.
OPERATIONS: dict[str, Callable[[int, int, bool], Operation]] = {
    "sep_conv_3x3": partial(Separable, kernel=3, dilation=1, repeats=2),
    "sep_conv_5x5": partial(Separable, kernel=5, dilation=1, repeats=2),
    "dil_conv_3x3": partial(Separable, kernel=3, dilation=2, repeats=1),
    "dil_conv_5x5": partial(Separable, kernel=5, dilation=2, repeats=1),
    "max_pool_3x3": partial(Pool, kind="max"),
    "avg_pool_3x3": partial(Pool, kind="avg"),
    "skip_connect": _skip,
    "nor_conv_1x1": partial(_full, kernel=1),
    "nor_conv_3x3": partial(_full, kernel=3),
}
