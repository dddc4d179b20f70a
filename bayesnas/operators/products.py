"""Any layer as one matrix product: a row of inputs and a row of outputs for each position."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bayesnas.graph.nodes import arguments, op_name, shape
from bayesnas.kernels.patches import Patches
from bayesnas.operators.channels.flow import Layer


class Spacing(NamedTuple):
    """A convolution's stride, padding and so on, in which the calls of one weight may differ."""

    operator: Any
    args: list[Any]
    kwargs: dict[str, Any]

    @staticmethod
    def of(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> "Spacing":
        named = {k: x for k, x in kwargs.items() if k not in ("input", "weight", "bias", "groups")}
        return Spacing(operator, [1 if i == 6 else x for i, x in enumerate(args)][3:], named)


class Product:
    """A convolution's row of inputs is its patch: `taps` values of each channel, side by side.

    Each of a convolution's `groups` is a product of its own, so every matrix has them on axis 0.
    """

    def __init__(self, layer: Layer, weight: Tensor) -> None:
        self._layer, self._kernel = layer, weight.shape[2:]
        self.groups = arguments(layer.node)[6] if op_name(layer.node).startswith("conv") else 1
        self.channels, self.taps = weight.shape[layer.weight_in_axis], prod(self._kernel)
        # From the end: a single sample may have lost its batch axis.
        self._in_axis = -1 if layer.recurs else layer.data_axis - len(shape(layer.source))
        self._out_axis = -1 if layer.recurs else layer.out_axis - len(shape(layer.node))
        self._patches: tuple[tuple[torch.Size, Spacing], Tensor] | None = None

    def matrix(self, weight: Tensor) -> Tensor:
        """`[groups, outputs, inputs]`."""
        weight = weight.movedim(self._layer.weight_in_axis, 1)
        return weight.reshape(self.groups, -1, self.channels * self.taps)

    def weight(self, matrix: Tensor) -> Tensor:
        """The reverse of `matrix`."""
        weight = matrix.reshape(-1, self.channels, *self._kernel)
        return weight.movedim(1, self._layer.weight_in_axis)

    def outputs(self, y: Tensor) -> Tensor:
        """`[groups, rows, outputs]`."""
        y = y.movedim(self._out_axis, -1)
        return y.reshape(-1, self.groups, y.shape[-1] // self.groups).transpose(0, 1)

    def inputs(
        self, x: Tensor, rows: Tensor | None = None, geometry: Spacing | None = None
    ) -> Tensor:
        """`[groups, rows, inputs]`. With `rows`, only their patches are built.

        Without a `geometry`, that of the recorded call serves.
        """
        found = self.unbuilt_inputs(x, rows, geometry)
        return found.matrix() if isinstance(found, Patches) else found

    def unbuilt_inputs(
        self, x: Tensor, rows: Tensor | None, geometry: Spacing | None
    ) -> Tensor | Patches:
        """The same, but a convolution's are only described."""
        sizes = x.shape[x.dim() - len(self._kernel) :]
        pixels = x.movedim(self._in_axis, -1).reshape(-1, self.groups, self.channels)
        if not self._kernel:
            return (pixels if rows is None else pixels[rows]).transpose(0, 1)
        node = self._layer.node
        places = self._places(
            sizes, geometry or Spacing.of(node.target, arguments(node), {}), x.device
        )
        pixels = pixels.unflatten(0, (-1, sizes.numel()))
        rows = torch.arange(len(pixels) * len(places), device=x.device) if rows is None else rows
        return Patches(pixels, places, rows)

    def _places(self, sizes: torch.Size, geometry: Spacing, device: torch.device) -> Tensor:
        """`[positions, taps]`: the pixel under each tap, or -1 in the padding.

        The layer's own operator finds them, from numbered pixels and one-hot filters.
        """
        if self._patches is None or self._patches[0] != (sizes, geometry):
            exact = torch.float64
            filters = torch.eye(self.taps, dtype=exact).view(self.taps, 1, *self._kernel)
            filters = filters.movedim(1, self._layer.weight_in_axis)
            numbers = torch.arange(1, sizes.numel() + 1, dtype=exact).view(1, 1, *sizes)
            found = geometry.operator(numbers, filters, None, *geometry.args, **geometry.kwargs)
            places = found.reshape(self.taps, -1).t().long() - 1
            self._patches = (sizes, geometry), places.contiguous().to(device)
        return self._patches[1]
