"""One step of many small networks at once: from lagged samples and a memory to the next output."""

from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

Affine = Callable[[int, Tensor], Tensor]
"""Applies the layer of that number to `[networks, samples, inputs]`."""

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "tanh": torch.tanh,
    "relu": torch.relu,
    "silu": functional.silu,
}


class Stepper:
    """The shape of a network. Its weights are a vector, and several networks' a matrix.

    Each layer is `[inputs + 1, outputs]` with the bias last. The last layer also reads the
    regressors, so that a linear system needs no hidden unit.
    """

    memory = 0

    def __init__(self, sizes: Sequence[tuple[int, int]], shared: int) -> None:
        """The first `shared` inputs of the last layer are those of the first."""
        self.shapes = [torch.Size([inputs + 1, outputs]) for inputs, outputs in sizes]
        self.size, self._shared = sum(shape.numel() for shape in self.shapes), shared

    @cached_property
    def links(self) -> Tensor:
        """`[2, weights]`: what each reads and what it writes, counted through all layers."""
        ends = (torch.arange(sum(sizes)).split(sizes) for sizes in zip(*self.shapes, strict=True))
        return torch.cat([torch.cartesian_prod(*pair) for pair in zip(*ends, strict=True)]).T

    def groups(self) -> Tensor:
        """A group is all the weights that read one signal. Those of the regressors come first."""
        signals = torch.arange(sum(inputs for inputs, _ in self.shapes))
        signals[-self.shapes[-1][0] :][: self._shared] = torch.arange(self._shared)
        return signals.unique(return_inverse=True)[1][self.links[0]]

    def __call__(self, affine: Affine, regressors: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    def layers(self, weights: Tensor) -> list[Tensor]:
        parts = weights.split([shape.numel() for shape in self.shapes], -1)
        return [part.unflatten(-1, shape) for part, shape in zip(parts, self.shapes, strict=True)]

    def affine(self, weights: Tensor) -> Affine:
        layers = [(x[:, -1:].contiguous(), x[:, :-1].contiguous()) for x in self.layers(weights)]
        return lambda index, x: torch.baddbmm(layers[index][0], x, layers[index][1])

    def initial(self, networks: int) -> Tensor:
        """The last layer starts at zero, so that the first simulation is stable."""
        weights = torch.randn(networks, self.size, dtype=torch.float64)
        *hidden, last = self.layers(weights)
        for layer in hidden:
            layer[:, :-1] *= (layer.shape[1] - 1) ** -0.5
            layer[:, -1] *= 0.5
        last *= 0.01
        return weights


class Perceptron(Stepper):
    def __init__(
        self, regressors: int, hidden: Sequence[int], outputs: int, activation: str
    ) -> None:
        sizes = list(zip([regressors, *hidden], hidden, strict=False))
        super().__init__([*sizes, (regressors + sum(hidden[-1:]), outputs)], regressors)
        self.depth, self._activation = len(hidden), ACTIVATIONS[activation]

    def __call__(self, affine: Affine, regressors: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        x = regressors
        for index in range(self.depth):
            x = self._activation(affine(index, x))
        return affine(self.depth, torch.cat([regressors, x], -1) if self.depth else x), memory


class Lstm(Stepper):
    def __init__(self, regressors: int, units: int, outputs: int) -> None:
        signals = regressors + units
        super().__init__([(signals, 4 * units), (signals, outputs)], signals)
        self.memory = 2 * units

    def __call__(self, affine: Affine, regressors: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        hidden, cell = memory.chunk(2, -1)
        enter, stay, new, leave = affine(0, torch.cat([regressors, hidden], -1)).chunk(4, -1)
        cell = stay.sigmoid() * cell + enter.sigmoid() * new.tanh()
        hidden = leave.sigmoid() * cell.tanh()
        return affine(1, torch.cat([regressors, hidden], -1)), torch.cat([hidden, cell], -1)
