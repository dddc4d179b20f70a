"""Large float32 matrix products by oneDNN, which is twice as fast as MKL on AMD's processors.

PyTorch hands them over only when bfloat16 is allowed in their place. oneDNN takes that offer only
with AMX, so on other processors the result is float32's. A trial says which is the case.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache

import torch
from torch import nn

from bayesnas.devices import switched

LEAST_WEIGHTS = 2**16  # for smaller layers, oneDNN's slower call costs more than it saves
LEAST_ONE_OFF = 2**31
_SWITCHES = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]


def has_large_matrix(model: nn.Module) -> bool:
    return any(w.is_cpu and w.dim() == 2 and w.numel() >= LEAST_WEIGHTS for w in model.parameters())


@contextmanager
def fast_products(wanted: bool = True) -> Iterator[None]:
    """A precision that the user has set stays."""
    if wanted and _SWITCHES.fp32_precision == "none" and _stays_exact():
        with switched([_SWITCHES], "bf16"):
            yield
    else:
        yield


@contextmanager
def plain_products() -> Iterator[None]:
    """oneDNN takes a hundred times as long to add a product into blocks of a matrix's columns."""
    with switched([_SWITCHES], "ieee"):
        yield


def one_off_products(multiplications: float) -> AbstractContextManager[None]:
    """For a shape that will not recur. oneDNN compiles a kernel for each, and keeps its memory."""
    return fast_products() if multiplications >= LEAST_ONE_OFF else plain_products()


@cache
def _stays_exact() -> bool:
    value = 1 + 2**-12  # which bfloat16 rounds to 1
    matrix = torch.full((256, 256), value, dtype=torch.float32, device="cpu")
    with switched([_SWITCHES], "bf16"), torch.autocast("cpu", enabled=False):
        return bool((matrix @ torch.ones_like(matrix) == 256 * value).all())
