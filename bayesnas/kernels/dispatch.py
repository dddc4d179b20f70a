"""When the CPU kernels may run."""

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode


def is_traced() -> bool:
    """True under export, compilation or operator counting, which see only stock operators."""
    return torch.compiler.is_compiling() or is_in_torch_dispatch_mode()


def uses_numba(x: Tensor) -> bool:
    return (
        not is_traced()
        and x.is_cpu
        and x.dtype == torch.float32
        and x.numel() > 0
        and not torch.is_autocast_enabled("cpu")
    )
