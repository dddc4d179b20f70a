"""The mean and the covariance of weighted rows, streamed, in memory that the rows do not change."""

from collections.abc import Callable, Iterator, Sequence
from math import ceil

import torch
from torch import Tensor

from bayesnas.kernels.cpu_products import one_off_products
from bayesnas.kernels.patches import Patches

STRIP = 512  # rows of the matrix that are added at once, each only up to the diagonal


class Gram:
    """Of rows `[groups, rows, width]`. Past `most_entries`, only blocks on the diagonal are kept.

    `spans` has the columns of each block. They do not part a run of `together` columns.
    """

    def __init__(
        self, like: Tensor, groups: int, width: int, most_entries: int, together: int = 1
    ) -> None:
        runs = width // together
        step = together * ceil(runs / min(runs, ceil(groups * width**2 / most_entries)))
        self.spans = [slice(start, min(start + step, width)) for start in range(0, width, step)]
        like = like.new_zeros((), dtype=torch.promote_types(like.dtype, torch.float32))
        self._lower = [like.new_zeros(groups, *[s.stop - s.start] * 2) for s in self.spans]
        self._sum, self._weights = like.new_zeros(groups, 1, width), like.new_zeros(2)
        self._centre: Tensor | None = None

    @property
    def widest(self) -> int:
        return self.spans[0].stop

    def add(self, rows: Tensor | Patches, weights: Tensor) -> None:
        """Sums are taken about the first rows' mean, so that float32 does not cancel."""
        weights = weights.to(self._sum.dtype)
        self._weights += torch.stack([weights.sum(), weights.square().sum()])
        if isinstance(rows, Patches) and rows.fuses and weights.dtype == torch.float32:
            return self._add_patches(rows, weights)
        with one_off_products(len(weights) * self._sum.numel() * self.widest):
            self._add_rows(rows.matrix() if isinstance(rows, Patches) else rows, weights)

    def _add_patches(self, patches: Patches, weights: Tensor) -> None:
        if self._centre is None:
            self._centre = patches.sums(weights, torch.zeros_like(self._sum)) / weights.sum()
        self._sum += patches.sums(weights, self._centre)
        for span, lower in zip(self.spans, self._lower, strict=True):
            patches.add_products(lower, span, weights, self._centre)

    def _add_rows(self, rows: Tensor, weights: Tensor) -> None:
        rows = rows.to(weights.dtype)
        if self._centre is None:
            self._centre = weights[None] @ rows / weights.sum()
        root = weights.sqrt()
        rows = (rows - self._centre).mul_(root[:, None])
        self._sum += root[None] @ rows
        for span, lower in zip(self.spans, self._lower, strict=True):
            block = rows[..., span]
            for start in range(0, block.shape[2], STRIP):
                end = start + STRIP
                lower[:, start:end, :end] += block[..., start:end].mT @ block[..., :end]

    def average(self, over_ranks: Callable[[Sequence[Tensor]], None], ranks: int) -> None:
        """Pool the rows of all ranks, each of which has its own centre. `over_ranks` is a mean."""
        own, common = self.mean[:, None] - self._offset, self.mean[:, None].clone()
        over_ranks([common])
        shift, self._centre = own - common, common
        for span, lower in zip(self.spans, self._lower, strict=True):
            by, sums = shift[..., span], self._sum[..., span]
            lower.baddbmm_(by.mT, sums + self.total * by).baddbmm_(sums.mT, by)
        self._sum += self.total * shift
        for tensor in (*self._lower, self._sum, self._weights):
            over_ranks([tensor])
            tensor *= ranks

    @property
    def total(self) -> Tensor:
        """The sum of the weights."""
        return self._weights[0]

    @property
    def rows(self) -> Tensor:
        """How many rows of equal weight would be as informative."""
        return (self._weights[0].square() / self._weights[1]).nan_to_num(1)

    @property
    def mean(self) -> Tensor:
        """`[groups, width]`."""
        return (self._offset if self._centre is None else self._centre + self._offset)[:, 0]

    def blocks(self, *, centred: bool) -> Iterator[Tensor]:
        """`[groups, n, n]` for each span: the covariance, or else the second moment."""
        for span, lower in zip(self.spans, self._lower, strict=True):
            block = lower.tril()
            block += lower.tril(-1).mT
            block /= self.total.clamp(min=1e-30)
            offset, mean = self._offset[..., span], self.mean[:, None, span]
            block.baddbmm_(offset.mT, offset, alpha=-1)
            yield block if centred else block.baddbmm_(mean.mT, mean)

    @property
    def _offset(self) -> Tensor:
        return self._sum / self.total.clamp(min=1e-30)
