"""Measure how far two networks' outputs are apart."""

from collections.abc import Sequence

import torch
from torch import Tensor

TOLERANCE = 1e-3
"""The largest `mismatch` that float32 rounding in a deep network explains."""


def mismatch(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The largest difference, relative to the largest value that was expected."""
    if [a.shape for a in actual] != [e.shape for e in expected]:
        return float("inf")
    got, wanted = (torch.cat([t.flatten().float() for t in ts]) for ts in (actual, expected))
    return difference(got, wanted)


def difference(got: Tensor, wanted: Tensor) -> float:
    """The largest one, relative to the largest finite value that was wanted."""
    gaps = (got - wanted).detach().abs().where(got != wanted, 0)  # masked logits are infinite
    return float(gaps.max() / wanted.detach().abs().nan_to_num(0, 0).max().clamp(min=1e-30))
