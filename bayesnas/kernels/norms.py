"""What the kernels of every device need to know of a batch norm. `None` is the identity."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn


def uses_batch(norm: nn.BatchNorm2d | None) -> bool:
    return norm is not None and (norm.training or not norm.track_running_stats)


def running(norm: Any) -> tuple[Tensor, Tensor, Tensor]:
    return norm.running_mean, norm.running_var, norm.num_batches_tracked


def check_count(count: int) -> None:
    if count < 2:
        raise ValueError("Batch norm needs more than one value per channel to train")


def track(measured: Iterable[tuple[Any, ...]]) -> None:
    """Move each norm's running statistics to the mean and unbiased variance that follow it."""
    stored, fresh, rates, counters = [], [], [], []
    for norm, *statistics in measured:
        if norm.track_running_stats:
            *tracked, seen = running(norm)
            stored += tracked
            fresh += statistics
            rates += [1 / (int(seen) + 1) if norm.momentum is None else norm.momentum] * 2
            counters.append(seen)
    if stored:
        torch._foreach_lerp_(stored, fresh, rates)
        torch._foreach_add_(counters, 1)
