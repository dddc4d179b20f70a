"""Several images, each with a norm and a gate: the launches that go forwards and back."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bayesnas.kernels.cuda import norm_tables, sums
from bayesnas.kernels.cuda.images import Images, channel_blocks, launcher, table, tile_count
from bayesnas.kernels.norms import check_count, running, track, uses_batch


class TermGrads(NamedTuple):
    images: Tensor  # stacked
    gate_parts: Tensor  # to be summed to the gates' shape
    affine: list[list[Tensor]]  # of each norm's weight and bias, if it has them


class Terms:
    """Making one does what calling each norm on its image would, short of normalising it.

    `columns` has each term's place among the gates.
    """

    def __init__(
        self, images: Images, norms: Sequence[nn.BatchNorm2d | None], columns: Sequence[int]
    ) -> None:
        self._batch, height, width, self._channels = images.size
        self._pixels, self._count = height * width, len(norms)
        self._affine = [norm is not None and norm.affine for norm in norms]
        device, measured = images.first.device, [uses_batch(norm) for norm in norms]
        self._places = table(tuple(zip(measured, columns, strict=True)), torch.int32, device)
        zeros, ones = (table((x,) * self._channels, torch.float32, device) for x in (0, 1))
        given: list[Tensor] = []
        for norm, measures, affine in zip(norms, measured, self._affine, strict=True):
            given += (zeros, ones) if norm is None or measures else running(norm)[:2]
            given += (norm.weight, norm.bias) if norm is not None and affine else (ones, zeros)
        epsilons = tuple(0.0 if norm is None else norm.eps for norm in norms)

        moments = zeros.new_empty(self._count, self._batch, 2, self._channels)
        if any(measured):
            check_count(self._batch * self._pixels)
            self._reduce(sums.moments_kernel, moments, *images.arguments(), self._places)
        self.norms = zeros.new_empty(self._count, 4, self._channels)
        fresh = zeros.new_empty(2 * self._count, self._channels)
        tables = torch.cat(given).float(), table(epsilons, torch.float32, device), self._places
        self._by_channel(norm_tables.norms_kernel, self.norms, fresh, moments, *tables)
        if any(measured):
            rows = fresh.unbind()
            track([(n, *rows[2 * k : 2 * k + 2]) for k, n in enumerate(norms) if measured[k]])

    def sum(self, images: Images, gates: Tensor) -> Tensor:
        batch, channels = self._batch, self._channels
        out = images.first.new_empty(images.size)
        launch = launcher(sums.weighted_sum_kernel, batch * tile_count(self._pixels), 1, channels)
        launch(
            out,
            *images.arguments(),
            self.norms,
            *self._gated(gates),
            self._count,
            batch,
            self._pixels,
        )
        return out.movedim(3, 1).detach()  # a view could not be changed in place

    def backward(self, images: Images, grads: Tensor, gates: Tensor) -> TermGrads:
        """`grads` is the sum's gradient, or else a stack with each normalised image's."""
        batch, count, channels, norms = self._batch, self._count, self._channels, self.norms
        given = grads, int(grads.dim() == 5), *images.arguments(), norms
        dots = norms.new_empty(count, batch, 2, channels)
        self._reduce(sums.dots_kernel, dots, *given)
        lines = norms.new_empty(4 * count, channels)
        parts = norms.new_empty(channel_blocks(channels), batch, count)
        gated = self._gated(gates)
        self._by_channel(norm_tables.norm_grads_kernel, lines, parts, dots, norms, *gated)
        out = grads.new_empty(count, *images.size)
        launch = launcher(sums.term_grads_kernel, batch * tile_count(self._pixels), count, channels)
        launch(out, *given, lines, *gated, batch, self._pixels)
        rows = list(lines.unbind()) if any(self._affine) else []
        affine = [rows[4 * k + 2 : 4 * k + 4] if has else [] for k, has in enumerate(self._affine)]
        return TermGrads(out, parts, affine)

    def _gated(self, gates: Tensor) -> tuple[Tensor, Tensor, int]:
        return self._places, gates, self._count * (len(gates) > 1)

    def _reduce(self, kernel: object, out: Tensor, *arguments: object) -> None:
        sizes = self._batch, self._count, self._channels
        launcher(kernel, *sizes)(out, *arguments, self._batch, self._pixels)

    def _by_channel(self, kernel: Any, out: Tensor, *arguments: object) -> None:
        grid = channel_blocks(self._channels), self._count
        with torch.cuda.device_of(out):
            kernel[grid](out, *arguments, self._batch, self._pixels, self._channels)


def open_gates(count: int, device: torch.device) -> Tensor:
    return table(((1,) * count,), torch.float32, device)
