"""Choose between the Triton kernels and the PyTorch paths."""

import os
from functools import cache
from importlib.util import find_spec

from torch import Tensor


@cache
def triton_is_installed() -> bool:
    return find_spec("triton") is not None


def uses_triton(tensor: Tensor) -> bool:
    """True on CUDA, and on the CPU under `TRITON_INTERPRET=1`, where Triton is installed."""
    interpreted = tensor.is_cpu and os.environ.get("TRITON_INTERPRET") == "1"
    return (tensor.is_cuda or interpreted) and triton_is_installed()
