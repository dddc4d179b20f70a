"""The memory and time of `epochs=0`, as the data and the widest layer grow. Linux only.

    python -m tools.benchmarks.one_shot_cost

An MLP loses half its MACs. Its error is given beside that of the same cut with no repair.
"""

import sys
import time

import torch
from torch import nn
from torch.utils.data import DataLoader

from bayesnas.compress import compress
from tools.benchmarks.table import report
from tools.benchmarks.timing import in_new_process, peak_megabytes

CASES = [(1640, 2048), (1640, 20_480), (16_384, 2048)]
FEATURES = 32


@torch.no_grad()
def measured(width, samples):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(FEATURES, width), nn.ReLU(), nn.Linear(width, FEATURES))
    inputs, new = torch.randn(samples, FEATURES), torch.randn(256, FEATURES)
    memory, start = peak_megabytes("cpu"), time.process_time()
    options = {"epochs": 0, "curvature_samples": samples, "loss": "mse"}
    result = compress(model, DataLoader(inputs, 256), **options)
    seconds, added = time.process_time() - start, peak_megabytes("cpu") - memory

    kept = torch.isin(model[0].bias, result.model[0].bias)
    wanted, unrepaired = model(new), model[2](model[:2](new) * kept)
    ours, theirs = ((x - wanted).var() / wanted.var() for x in (result.model(new), unrepaired))
    return {
        "width": width,
        "samples": samples,
        "CPU seconds": seconds,
        "MB added": added,
        "MB of the covariance": 4e-6 * width**2,
        "error": float(ours),
        "without repair": float(theirs),
        "ok": bool(ours < theirs / 2),
    }


if __name__ == "__main__":
    rows = (in_new_process(measured, *case) for case in CASES)
    sys.exit(not report("one-shot cost", rows, as_json=False))
