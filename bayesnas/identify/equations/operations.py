"""What a unit can compute from its three polynomials: the argument `h`, then `p` and `q`."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

ARGUMENT, FIRST, SECOND = range(3)
LARGEST_EXPONENT = 150.0  # so that sums of squares stay finite
TINY = 1e-100

Slopes = tuple[Tensor, Tensor, Tensor]


class UnitOperation(NamedTuple):
    name: str
    evaluate: Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Slopes]]
    linear: tuple[int, ...]  # the polynomials that the value is linear in


def _sin(h: Tensor, p: Tensor, q: Tensor) -> tuple[Tensor, Slopes]:
    """`p sin(h) + q cos(h)`, in which a phase is linear."""
    sin, cos = h.sin(), h.cos()
    return p * sin + q * cos, (p * cos - q * sin, sin, cos)


def _exp(h: Tensor, p: Tensor, q: Tensor) -> tuple[Tensor, Slopes]:
    """`p exp(h)`"""
    exp = h.clamp(-LARGEST_EXPONENT, LARGEST_EXPONENT).exp()
    value = p * exp
    return value, (value, exp, torch.zeros_like(q))


def _log(h: Tensor, p: Tensor, q: Tensor) -> tuple[Tensor, Slopes]:
    """`p log(h)`"""
    log = h.log()
    return p * log, (p / h, log, torch.zeros_like(q))


def _hill(h: Tensor, p: Tensor, q: Tensor) -> tuple[Tensor, Slopes]:
    """`p / (1 + |h|^(1 + q))`, so that pruning `q` leaves Michaelis-Menten kinetics."""
    size = h.abs().clamp(min=TINY)
    log = size.log()
    share = (-(1 + q) * log).sigmoid()
    fall = p * share * (share - 1)
    return p * share, (fall * (1 + q) * h.sign() / size, share, fall * log)


OPERATIONS = (
    UnitOperation("sin", _sin, (FIRST, SECOND)),
    UnitOperation("exp", _exp, (FIRST,)),
    UnitOperation("log", _log, (FIRST,)),
    UnitOperation("hill", _hill, (FIRST,)),
)
KINDS = {operation.name: kind for kind, operation in enumerate(OPERATIONS)}
