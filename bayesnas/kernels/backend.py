"""Choose between the Triton kernels and the PyTorch paths."""

import os
import warnings
from functools import cache
from importlib.util import find_spec

import torch
from torch import Tensor

from bayesnas.errors import first_line

LEAST_CAPABILITY = 80


@cache
def triton_is_installed() -> bool:
    return find_spec("triton") is not None


@cache
def _can_launch(index: int) -> bool:
    """Triton builds its launcher on first use, with a C compiler, `Python.h` and `libcuda`, any of
    which a slim container may lack. Asking it for its target tries them all.
    """
    try:
        from triton.runtime import driver

        with torch.cuda.device(index):
            target = driver.active.get_current_target()
        if target.backend != "cuda" or target.arch >= LEAST_CAPABILITY:
            return True
        cause = "the GPU is older than Ampere"
    except Exception as error:
        cause = first_line(error)
    warnings.warn(
        "Using the slower, unfused operations. Triton needs gcc or clang, Python's headers, "
        f"libcuda and a recent GPU, but: {cause}",
        stacklevel=1,
    )
    return False


def uses_triton(tensor: Tensor) -> bool:
    """True on CUDA, and on the CPU under `TRITON_INTERPRET=1`, where Triton is installed."""
    interpreted = tensor.is_cpu and os.environ.get("TRITON_INTERPRET") == "1"
    return triton_is_installed() and (
        interpreted or (tensor.is_cuda and _can_launch(tensor.get_device()))
    )
