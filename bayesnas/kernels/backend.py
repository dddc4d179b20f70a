"""Choose between the Triton kernels and the PyTorch paths."""

import os
import warnings
from functools import cache
from importlib.util import find_spec
from shutil import which

from torch import Tensor


@cache
def triton_is_installed() -> bool:
    return find_spec("triton") is not None


@cache
def _can_launch() -> bool:
    """Triton builds its launcher with a C compiler, which slim containers lack."""
    if os.environ.get("CC") or which("gcc") or which("clang"):
        return True
    warnings.warn("Triton needs gcc or clang: using the slower, unfused operations.", stacklevel=1)
    return False


def uses_triton(tensor: Tensor) -> bool:
    """True on CUDA, and on the CPU under `TRITON_INTERPRET=1`, where Triton is installed."""
    interpreted = tensor.is_cpu and os.environ.get("TRITON_INTERPRET") == "1"
    return triton_is_installed() and (interpreted or (tensor.is_cuda and _can_launch()))
