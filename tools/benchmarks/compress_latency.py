"""A pretrained ResNet-50 compressed to half its latency, then timed again beside timm's own.

    python -m tools.benchmarks.compress_latency [--photos DIR]

It takes a few steps on photos in class folders, or on noise, so this checks time, not accuracy.
The machine must be idle.
"""

import argparse
import statistics
import sys
from itertools import islice

import torch

from bayesnas.compress import Budget, compress
from bayesnas.data.load import load_dataset
from bayesnas.data.loader import TrainingLoader
from bayesnas.data.settings import Data
from bayesnas.graph.cost import count_macs
from bayesnas.models.factory import blueprint
from tools.benchmarks.table import report
from tools.benchmarks.timing import median_seconds

NAME, SHARE, BATCH, STEPS, ROUNDS = "resnet50.a1_in1k", 0.5, 8, 4, 5
LAYOUTS = {"channels last": torch.channels_last, "channels first": torch.contiguous_format}


def run(device, photos=None):
    torch.manual_seed(0)
    plan = blueprint("timm", NAME, {}, pretrained=True, side=None)
    dense = plan.build(plan.shape, plan.trained_classes).to(device).eval()
    with torch.no_grad():
        batches = [(x, dense(x.to(device)).argmax(1)) for x in _inputs(plan, photos)]
    settings = {"epochs": 1, "cycles": 2, "curvature_samples": 8, "lr": 0.001, "device": device}
    small = compress(dense, batches, budget=Budget(latency=SHARE), **settings).model
    inputs = batches[0][0].to(device)
    macs = count_macs(small, inputs) / count_macs(dense, inputs)
    for name, layout in LAYOUTS.items():
        models = [model.to(memory_format=layout) for model in (dense, small)]
        before, after = _alternately(models, inputs.contiguous(memory_format=layout), device)
        ratios = sorted(old / new for old, new in zip(before, after, strict=True))
        row = {
            "layout": name,
            "% of MACs": 100 * macs,
            "dense ms": 1000 * statistics.median(before),
            "compressed ms": 1000 * statistics.median(after),
            "times as fast": statistics.median(ratios),
            "range": f"{ratios[0]:.2f} to {ratios[-1]:.2f}",
        }
        # The budget is for the layout of the batches.
        is_budgeted = inputs.is_contiguous(memory_format=layout)
        yield row | ({"ok": row["times as fast"] >= 1 / SHARE} if is_budgeted else {})


def _inputs(plan, photos):
    if photos is None:
        return [torch.randn(BATCH, *plan.shape[1:], 3).movedim(-1, 1) for _ in range(STEPS)]
    data = Data("folder", photos, limit=BATCH * STEPS)
    dataset = load_dataset(data, shape=plan.shape, mean=plan.mean, std=plan.std)
    return [inputs for inputs, _ in islice(TrainingLoader(dataset, BATCH), STEPS)]


@torch.no_grad()
def _alternately(models, inputs, device):
    """Each model's seconds in each round, after one round to warm up."""
    rounds = [
        [median_seconds(lambda m=model: m(inputs), device, 1, warmups=0) for model in models]
        for _ in range(1 + ROUNDS)
    ]
    return zip(*rounds[1:], strict=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", help="class folders; else noise")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--json", action="store_true")
    given = parser.parse_args()
    title = f"{NAME} ({given.device}, {torch.get_num_threads()} threads)"
    return 0 if report(title, run(given.device, given.photos), given.json) else 1


if __name__ == "__main__":
    sys.exit(main())
