"""Some of a convolution's patches, and their weighted moments without a matrix of them."""

from typing import NamedTuple

import torch
from torch import Tensor

from bayesnas.kernels.backend import uses_triton


class Patches(NamedTuple):
    """Stands for its `matrix()`.

    pixels: `[samples, pixels, groups, channels]`.
    places: `[positions, taps]`, the pixel under each tap, or -1 in the padding.
    rows: the patches that are meant, numbered through each sample's positions in turn.
    """

    pixels: Tensor
    places: Tensor
    rows: Tensor

    def matrix(self) -> Tensor:
        """`[groups, rows, inputs]`, with the taps of each channel side by side."""
        _, pixels, groups, channels = self.pixels.shape
        positions, taps = self.places.shape
        places = self.places[self.rows % positions]
        index = (self.rows // positions * pixels)[:, None] + places.clamp(min=0)
        found = self.pixels.reshape(-1, groups * channels)[index].mul_(places[..., None] >= 0).mT
        return found.reshape(len(found), groups, channels * taps).transpose(0, 1)

    @property
    def fuses(self) -> bool:
        """With one tap the matrix is no larger than the input, and cuBLAS multiplies it best."""
        exact = self.pixels.dtype == torch.float64
        return uses_triton(self.pixels) and self.places.shape[1] > 1 and not exact

    def sums(self, weights: Tensor, centre: Tensor) -> Tensor:
        """`weights @ (matrix() - centre)`, as `[groups, 1, inputs]`. Only if it `fuses`."""
        from bayesnas.kernels.cuda.patch_moments import sums

        return sums(*self, weights, centre)

    def add_products(self, lower: Tensor, span: slice, weights: Tensor, centre: Tensor) -> None:
        """Add `m^T diag(weights) m` to the triangle `lower`, where `m` is `matrix() - centre` in
        the columns `span`, which must not part a channel's taps. Only if it `fuses`.
        """
        from bayesnas.kernels.cuda.patch_moments import add_products

        add_products(lower, span.start, *self, weights, centre)
