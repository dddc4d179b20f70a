"""Partitions of a tensor's elements into groups."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor, nn


class Groups(nn.Module):
    """`index` broadcasts against the tensor, and holds each element's group."""

    index: Tensor

    def __init__(self, index: Tensor) -> None:
        super().__init__()
        self.register_buffer("index", index, persistent=False)
        self.count = int(index.max()) + 1

    @staticmethod
    def spanning(shape: Sequence[int], axes: Collection[int] = ()) -> "Groups":
        """Groups that each span `axes`. With none, every element is its own group."""
        sizes = torch.Size(1 if axis in axes else size for axis, size in enumerate(shape))
        return Groups(torch.arange(sizes.numel()).view(sizes))

    def sum(self, values: Tensor) -> Tensor:
        partial = values.sum_to_size(self.index.shape).flatten()
        return partial.new_zeros(self.count).index_add_(0, self.index.flatten(), partial)

    def norm(self, values: Tensor) -> Tensor:
        return self.sum(values.square()).sqrt()

    def spread(self, values: Tensor) -> Tensor:
        """One value for each group, made to broadcast against the tensor."""
        return values[self.index]
