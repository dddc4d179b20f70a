"""Calling a kernel on as many threads as PyTorch uses."""

import threading

import numba
import torch

_local = threading.local()


def workers(batch: int) -> int:
    """Ready Numba's threads, and return the number of shares to split a batch into."""
    threads = torch.get_num_threads()
    if getattr(_local, "threads", None) != threads:
        most = numba.config.NUMBA_NUM_THREADS  # type: ignore[attr-defined]
        numba.set_num_threads(min(threads, most))
        # Numba's start-up resets the OpenMP runtime, which PyTorch shares.
        torch.set_num_threads(threads)
        _local.threads = threads
    return min(threads, batch)


def empty_images(batch: int, channels: int, height: int, width: int) -> torch.Tensor:
    shape = batch, channels, height, width
    return torch.empty(shape, dtype=torch.float32, memory_format=torch.channels_last)


def pointer(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()
