"""Weightless ways to take fewer or coarser pixels."""

from torch import Tensor
from torch.nn import functional

from bayesnas.kernels.dispatch import is_traced, uses_numba


def pool(x: Tensor, kind: str, stride: int) -> Tensor:
    """3x3, and of the same size at stride 1."""
    if kind == "avg":
        x = x.contiguous() if x.is_cuda else x  # `substitutes.py` says why
        return functional.avg_pool2d(x, 3, stride, padding=1, count_include_pad=False)
    if uses_numba(x):
        from bayesnas.kernels.cpu.max_pool import MaxPool

        return MaxPool.apply(x, stride)
    return functional.max_pool2d(x, 3, stride, padding=1)


def even_and_odd(x: Tensor) -> tuple[Tensor, ...]:
    """The pixels whose row and column are both even, and both odd. The sides must be even."""
    if is_traced():
        return x[:, :, ::2, ::2], x[:, :, 1::2, 1::2]
    # Each slice's gradient would fill a tensor of its own, and channels first.
    blocks = x.movedim(1, 3).unflatten(2, (-1, 2)).unflatten(1, (-1, 2))
    return tuple(half.movedim(3, 1) for half in blocks.diagonal(0, 2, 4).movedim(4, 0))
