"""When the CPU kernels may run."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

_plain: list[None] = []


@contextmanager
def as_exported() -> Iterator[None]:
    """Run stock operators only, as an exported network does."""
    _plain.append(None)
    try:
        yield
    finally:
        _plain.pop()


def is_traced() -> bool:
    """True under export, compilation or operator counting, which see only stock operators."""
    return torch.compiler.is_compiling() or bool(_plain) or is_in_torch_dispatch_mode()


def uses_numba(x: Tensor) -> bool:
    return (
        not is_traced()
        and x.is_cpu
        and x.dtype == torch.float32
        and x.numel() > 0
        and not torch.is_autocast_enabled("cpu")
    )
