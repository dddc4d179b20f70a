"""Every fused CUDA operation: its error against float64, its speed against its plain form, and its
share of the device's memory or arithmetic limit, whichever binds.
"""

from functools import cache
from itertools import chain

import torch
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from tools.benchmarks import curvature, gated_sum, patches
from tools.benchmarks.timing import median_seconds, relative_error

TOLERANCES = {"float32": 1e-4, "bfloat16": 2e-2}
# Rounding flips some ReLUs between two convolutions; a wrong kernel is off by about 1.
PAST_A_RELU = {"float32": 1e-2, "bfloat16": 0.25}
LEAST_SPEED = 2


@cache
def limits(device, precision):
    """The bytes a second of a large copy, and the operations a second of a large product."""
    side = 8192 if device == "cuda" else 64
    matrix = torch.randn(side, side, device=device, dtype=getattr(torch, precision))
    copy, product = (
        median_seconds(work, device, 3, calls=5) for work in (matrix.clone, lambda: matrix @ matrix)
    )
    return 2 * matrix.nbytes / copy, 2 * side**3 / product


def least_seconds(plain, device, precision):
    """To read each operand and write each result once, or to do the products."""
    with FlopCounterMode(display=False) as counter:
        results = plain()
    moved = sum(x.nbytes for x in tree_leaves([plain.args, results]) if torch.is_tensor(x))
    bandwidth, arithmetic = limits(device, precision)
    return max(moved / bandwidth, counter.get_total_flops() / arithmetic)


def run(device):
    """On the CPU this needs `TRITON_INTERPRET=1`, and the times mean nothing."""
    small = device == "cpu"
    effort = {"repeats": 1, "warmups": 0} if small else {"repeats": 5, "calls": 10}
    rows = []
    for name, *forms in chain(*(x.cases(device, small) for x in (gated_sum, curvature, patches))):
        fused, plain, reference = forms
        actual, wanted = ([x] if torch.is_tensor(x) else x for x in (fused(), reference()))
        error = max(relative_error([a], [b]) for a, b in zip(actual, wanted, strict=True))
        ours, theirs = (median_seconds(form, device, **effort) for form in (fused, plain))
        precision = name.rpartition(", ")[2]
        tolerance = (PAST_A_RELU if "separable" in name else TOLERANCES)[precision]
        row = {
            "case": name,
            "ms": 1e3 * ours,
            "speed/plain": theirs / ours,
            "error": error,
            "share of limit": least_seconds(plain, device, precision) / ours,
            "ok": error <= tolerance and (small or theirs / ours >= LEAST_SPEED),
        }
        rows.append(row)
    return rows
