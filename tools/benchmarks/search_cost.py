"""The whole default search of CIFAR-10, start-up included, beside first-order DARTS."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from torch.nn import functional

from tools.benchmarks.plain_supernet import PlainSupernet
from tools.benchmarks.timing import in_new_process, median_seconds, now

# Liu, Simonyan and Yang (2019): half the images train the weights, and half the architecture.
EPOCHS, BATCH, IMAGES = 50, 64, 25_000
LEAST_SPEED = 50
MOST_SECONDS = {"cpu": float("inf"), "cuda": 300}


def darts_seconds(device):
    """Extrapolated from its steps, in channels-last and with no time for loading or validation."""
    model = PlainSupernet().to(device, memory_format=torch.channels_last)
    inputs = torch.randn(BATCH, 3, 32, 32, device=device).to(memory_format=torch.channels_last)
    targets = torch.randint(10, (BATCH,), device=device)
    weights = [weight for weight in model.parameters() if weight is not model.gates]
    optimizers = torch.optim.Adam([model.gates], 3e-4), torch.optim.SGD(weights, 0.025, 0.9)

    def step():
        for optimizer in optimizers:
            optimizer.zero_grad()
            loss = functional.cross_entropy(model(inputs), targets)
            loss.backward(inputs=optimizer.param_groups[0]["params"])
            optimizer.step()

    return median_seconds(step, device, 3, warmups=1) * EPOCHS * IMAGES / BATCH


def run(device):
    theirs = in_new_process(darts_seconds, device)
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch)
        line = [sys.executable, "-m", "bayesnas.search", f"device={device}", f"out={out}"]
        start = now(device)
        subprocess.run(line, stdout=sys.stderr, check=True)
        seconds = now(device) - start
        params = json.loads((out / "result.json").read_text())["params"]
    row = {"seconds": seconds, "DARTS hours": theirs / 3600, "speed/DARTS": theirs / seconds}
    ok = row["speed/DARTS"] >= LEAST_SPEED and seconds <= MOST_SECONDS[device]
    yield row | {"params": params, "ok": ok}
