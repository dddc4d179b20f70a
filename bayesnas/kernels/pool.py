"""3x3 pools that keep the size at stride 1."""

from torch import Tensor
from torch.nn import functional

from bayesnas.kernels.dispatch import uses_numba


def pool(x: Tensor, kind: str, stride: int) -> Tensor:
    if kind == "avg":
        x = x.contiguous() if x.is_cuda else x  # `bayesnas.graph.pools` says why
        return functional.avg_pool2d(x, 3, stride, padding=1, count_include_pad=False)
    if uses_numba(x):
        from bayesnas.kernels.cpu.max_pool import MaxPool

        return MaxPool.apply(x, stride)
    return functional.max_pool2d(x, 3, stride, padding=1)
