"""Keeping one step's memory for the next."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGEST_BLOCK = 2**25  # the most that glibc's own tuning ever serves from its heap


@contextmanager
def reusing_memory() -> Iterator[None]:
    """glibc returns a step's freed activations to the system, so the next step would fault every
    page in again. That is about a sixth of a step on a CPU.
    """
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    set_option = ctypes.CDLL(None).mallopt
    set_option(_M_MMAP_THRESHOLD, _LARGEST_BLOCK)
    set_option(_M_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        set_option(_M_TRIM_THRESHOLD, 2 * _LARGEST_BLOCK)  # where its own tuning would end
