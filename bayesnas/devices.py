"""What differs between devices: their random numbers, their precision, and copies to them."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor


def sent(tensor: Tensor, device: torch.device | str) -> Tensor:
    """A copy from ordinary memory would wait for all the work that a GPU has queued."""
    if tensor.is_cpu and torch.device(device).type == "cuda" and tensor.layout == torch.strided:
        repeats = 0 in tensor.stride()  # which pinning cannot copy
        tensor = (tensor.contiguous() if repeats else tensor).pin_memory()
    return tensor.to(device, non_blocking=tensor.is_cpu)


def forked_randomness(device: torch.device, enabled: bool = True) -> AbstractContextManager[None]:
    """No other device is touched: it may be unusable, and waking it takes its memory."""
    if device.type in ("cpu", "meta"):
        return torch.random.fork_rng([], enabled)
    return torch.random.fork_rng([device], enabled, device_type=device.type)


@contextmanager
def switched(switches: Sequence[Any], precision: str) -> Iterator[None]:
    """Set the `fp32_precision` of some of `torch.backends`, and put it back."""
    before = [switch.fp32_precision for switch in switches]
    try:
        for switch in switches:
            switch.fp32_precision = precision
        yield
    finally:
        for switch, usual in zip(switches, before, strict=True):
            switch.fp32_precision = usual


def seed_generators(seed: int, device: torch.device) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
    elif device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)
