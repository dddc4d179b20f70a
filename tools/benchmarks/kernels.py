"""Every fused CUDA operation: its error against float64, and its speed against its plain form."""

from itertools import chain

import torch

from tools.benchmarks import curvature, gated_sum
from tools.benchmarks.timing import median_seconds, relative_error

TOLERANCES = {"float32": 1e-4, "bfloat16": 2e-2}


def run(device):
    """On the CPU this needs `TRITON_INTERPRET=1`, and the times mean nothing."""
    small = device == "cpu"
    effort = {"repeats": 1, "warmups": 0} if small else {"repeats": 5, "calls": 10}
    rows = []
    for name, *forms in chain(gated_sum.cases(device, small), curvature.cases(device, small)):
        fused, plain, reference = forms
        actual, wanted = ([x] if torch.is_tensor(x) else x for x in (fused(), reference()))
        error = max(relative_error([a], [b]) for a, b in zip(actual, wanted, strict=True))
        ours, theirs = (median_seconds(form, device, **effort) for form in (fused, plain))
        row = {
            "case": name,
            "ms": 1e3 * ours,
            "speed/plain": theirs / ours,
            "error": error,
            "ok": error <= TOLERANCES[name.rpartition(", ")[2]],
        }
        rows.append(row)
    return rows
