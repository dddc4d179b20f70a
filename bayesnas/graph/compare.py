"""Measure how far two networks' outputs are apart."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from bayesnas.graph.capture import evaluating

TOLERANCE = 1e-3
"""The largest `mismatch` that float32 rounding in a deep network explains."""


def mismatch(network: nn.Module, reference: nn.Module, inputs: Tensor) -> float:
    """The largest difference in eval mode, relative to the reference's largest output."""
    with evaluating(network), evaluating(reference), torch.no_grad(), _full_precision(inputs):
        actual, expected = (pytree.tree_leaves(n(inputs.clone())) for n in (network, reference))
    if [a.shape for a in actual] != [e.shape for e in expected]:
        return float("inf")
    got, wanted = (torch.cat([t.flatten().float() for t in ts]) for ts in (actual, expected))
    return difference(got, wanted)


def difference(got: Tensor, wanted: Tensor) -> float:
    """The largest one, relative to the largest value that was wanted."""
    return float((got - wanted).detach().abs().max() / wanted.detach().abs().max().clamp(min=1e-30))


@contextmanager
def _full_precision(inputs: Tensor) -> Iterator[None]:
    """Autocast and TensorFloat-32 round by more than the tolerance."""
    backends: Any = torch.backends
    switches = (backends.cuda.matmul, backends.cudnn.conv) if inputs.is_cuda else ()
    before = [switch.fp32_precision for switch in switches]
    try:
        for switch in switches:
            switch.fp32_precision = "ieee"
        with torch.autocast(inputs.device.type, enabled=False):
            yield
    finally:
        for switch, precision in zip(switches, before, strict=True):
            switch.fp32_precision = precision
