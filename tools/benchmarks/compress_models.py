"""Stock timm architectures, one from each family, compressed to 60% of their MACs.

    python -m tools.benchmarks.compress_models [NAME ...]

Each takes a few steps on random 64 px images, so this checks class, sizes and files, not accuracy.
The exports are then loaded in a process that imports only PyTorch.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from bayesnas.compress import Budget, compress
from bayesnas.deploy.capture import capture
from bayesnas.graph.cost import count_macs
from bayesnas.models.factory import blueprint
from tools.benchmarks.table import report

NAMES = [
    *("resnet18", "resnext26ts", "resnest14d", "regnety_002", "skresnet18", "dla34"),
    *("mobilenetv2_050", "mobilenetv3_small_050", "efficientnet_b0", "ghostnet_050"),
    *("repvgg_a0", "ese_vovnet19b_dw", "cs3darknet_focus_s", "convnext_atto", "poolformer_s12"),
    *("vit_tiny_patch16_224", "pvt_v2_b0", "edgenext_xx_small", "mobilevit_xxs", "mixer_s32_224"),
]
SHARE, SIDE = 0.6, 64
RELOAD = """
import sys, torch
for file in sys.argv[1:]:
    inputs, outputs = torch.load(file + ".pt")
    print(torch.allclose(torch.export.load(file).module()(inputs), outputs, rtol=1e-3, atol=1e-4))
"""


def run(device, names=NAMES):
    with tempfile.TemporaryDirectory() as folder:
        files = [str(Path(folder, f"{name}.pt2")) for name in names]
        shares = [_compress(name, device, file) for name, file in zip(names, files, strict=True)]
        line = [sys.executable, "-I", "-c", RELOAD, *files]
        reloads = subprocess.run(line, stdout=subprocess.PIPE, text=True, check=True).stdout.split()
    for name, (share, dense, small), reloaded in zip(names, shares, reloads, strict=True):
        ok = 0.97 * SHARE <= share <= SHARE and reloaded == "True" and small == dense
        yield {
            "model": name,
            "% of MACs": f"{100 * share:.2f}",
            "reloads": reloaded,
            "second size": small if dense else "not the dense one either",
            "ok": ok,
        }


def _compress(name, device, file):
    torch.manual_seed(0)
    plan = blueprint("timm", name, {}, pretrained=False, side=SIDE)
    model = plan.build(plan.shape, 10)
    batches = [torch.randn(8, *plan.shape) for _ in range(4)]
    settings = {"epochs": 1, "cycles": 2, "curvature_samples": 8, "device": device}
    small = compress(model, batches, budget=Budget(macs=SHARE), **settings).model.cpu()
    inputs = batches[0][:3]
    torch.export.save(capture(small, inputs), file)
    with torch.no_grad():
        torch.save((inputs, small(inputs)), f"{file}.pt")
    assert type(small) is type(model)
    larger = torch.randn(2, 3, SIDE + 32, SIDE + 64)
    resizes = [_runs(network.eval(), larger) for network in (model, small)]
    share = count_macs(small, inputs) / count_macs(model, inputs)
    print(name, f"{share:.4f}", file=sys.stderr, flush=True)
    return share, *resizes


@torch.no_grad()
def _runs(model, inputs):
    try:
        return model(inputs).shape == (len(inputs), 10)
    except (AssertionError, RuntimeError):
        return False


if __name__ == "__main__":
    sys.exit(not report("timm models", run("cpu", sys.argv[1:] or NAMES), as_json=False))
