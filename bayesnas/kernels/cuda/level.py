"""One step of each of a node's separable branches, in two launches whatever their number."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bayesnas.kernels.branch import Branch, Step
from bayesnas.kernels.cuda import depthwise
from bayesnas.kernels.cuda.images import Images, launcher, table, tile_count


def is_separable(branch: Branch) -> bool:
    """Whether each step has all its parts and keeps the channels, and only the first halves."""
    channels = branch.input.shape[1]
    return bool(branch.steps) and all(
        step.relu
        and step.depthwise is not None
        and step.pointwise is not None
        and step.depthwise.groups == step.pointwise.in_channels == channels
        and step.pointwise.out_channels == channels
        and (step.norm is None or step.norm.num_features == channels)
        and step.depthwise.stride[0] <= (1 if index else 2)
        for index, step in enumerate(branch.steps)
    )


class Traces(NamedTuple):
    """What a level's forward pass leaves: its weights, and each convolution's stacked outputs."""

    filters: Tensor
    mixers: Tensor
    filtered: Tensor
    mixed: Tensor


class Level:
    """`sources` has the place in `images` of what each step reads. The outputs have `size`."""

    def __init__(
        self, steps: Sequence[Step], sources: Sequence[int], images: Images, size: Sequence[int]
    ) -> None:
        layers: list[Any] = [step.depthwise for step in steps]
        self._filters = [layer.weight for layer in layers]
        self._mixers = [step.pointwise.weight for step in steps]  # type: ignore[union-attr]
        starts = accumulate((weight.numel() for weight in self._filters), initial=0)
        plans = tuple(
            (source, layer.kernel_size[0], layer.dilation[0], layer.stride[0] - 1, start)
            for source, layer, start in zip(sources, layers, starts, strict=False)
        )
        sides = (tuple(size[1:3]),) * images.stacked + tuple(x.shape[2:] for x in images.others)
        self._tables = [table(rows, torch.int32, images.first.device) for rows in (sides, plans)]
        self._tiles = tile_count(max(height * width for height, width in sides))
        self._size, self._count = size, len(steps)

    def forward(self, images: Images, norms: Tensor | None) -> Traces:
        """`norms` are those of the stacked images."""
        batch, height, width, channels = self._size
        filters = torch.cat([weight.flatten() for weight in self._filters]).float()
        filtered = images.first.new_empty(self._count, *self._size)
        launch = launcher(
            depthwise.depthwise_kernel, batch * tile_count(height * width), self._count, channels
        )
        launch(filtered, *self._read(images, norms, filters), filters, batch, height, width)
        mixers = torch.cat(self._mixers).reshape(-1, channels, channels).to(filtered.dtype)
        mixed = filtered.view(self._count, -1, channels).bmm(mixers.mT)
        return Traces(filters, mixers, filtered, mixed.view(filtered.shape))

    def backward(
        self, images: Images, norms: Tensor | None, traces: Traces, grads: Tensor, weights_too: bool
    ) -> tuple[Images, list[list[Tensor | None]]]:
        """The gradients of the normalised images, and of each step's two weights."""
        (batch, height, width, channels), count = self._size, self._count
        read = self._read(images, norms, traces.filters)
        filtered = grads.view(count, -1, channels).bmm(traces.mixers)
        out = Images(
            None if images.stack is None else torch.empty_like(images.stack),
            [torch.empty_like(x) for x in images.others],
        )
        sources = images.stacked + len(images.others)
        launch = launcher(
            depthwise.depthwise_input_grads_kernel, batch * self._tiles, sources, channels
        )
        launch(
            *out.arguments()[:2],
            filtered,
            *read,
            traces.filters,
            count,
            self._tiles,
            batch,
            height,
            width,
        )
        if not weights_too:
            return out, [[None, None] for _ in range(count)]
        filters = traces.filters.new_empty(batch, len(traces.filters))
        launch = launcher(depthwise.depthwise_weight_grads_kernel, batch, count, channels)
        launch(filters, filtered, *read, filters.shape[1], batch, height, width)
        # A product for each sample, since one long and narrow product would idle most of a GPU.
        left, right = (x.view(count * batch, -1, channels) for x in (grads, traces.filtered))
        mixers = left.mT.bmm(right).view(count, batch, -1).sum(1, dtype=torch.float32)
        pairs = zip(
            _parts(mixers, self._mixers), _parts(filters.sum(0), self._filters), strict=True
        )
        return out, [list(pair) for pair in pairs]

    def _read(self, images: Images, norms: Tensor | None, unread: Tensor) -> tuple[Any, ...]:
        return *images.arguments(), unread if norms is None else norms, *self._tables


def _parts(joined: Tensor, weights: Sequence[Tensor]) -> list[Tensor]:
    """With the weights' own strides, so that autograd keeps them without a copy."""
    starts = accumulate((weight.numel() for weight in weights), initial=0)
    pairs = zip(weights, starts, strict=False)
    return [joined.as_strided(weight.shape, weight.stride(), start) for weight, start in pairs]
