"""Whether found cells train reliably, with and without the norm that ends their network."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from bayesnas.data.load import data_root
from tools.benchmarks.search_quality import FOUND

SHORT = "preset=quick", "epochs=1", "dataset.limit=16000"
PHOTOS = "dataset=imagenet", "epochs=60", "batch_size=16", "lr=0.025", "lr_decay=0", "calibration=0"
MOST_SPREAD, LEAST_FIT, LEAST_HELD_OUT = 1.5, 90, 35


def command(name, *arguments):
    line = [sys.executable, "-m", f"bayesnas.{name}", *arguments]
    return subprocess.run(line, stdout=subprocess.PIPE, check=True).stdout


def accuracies(device, *arguments, splits=("test",)):
    with tempfile.TemporaryDirectory() as out:
        command("train", f"arch={FOUND}", f"device={device}", f"out={out}", *arguments)
        found = {"test": json.loads(Path(out, "result.json").read_text())["test_accuracy"]}
        if "train" in splits:
            found["train"] = json.loads(command("predict", f"run={out}", "split=train"))["accuracy"]
        return [100 * found[split] for split in splits]


def seeds(device):
    for norm in False, True:
        found = [accuracies(device, *SHORT, f"last_norm={norm}", f"seed={s}")[0] for s in range(3)]
        spread, shown = max(found) - min(found), " ".join(f"{x:.2f}" for x in found)
        ok = spread <= MOST_SPREAD or not norm
        yield {"case": f"last_norm={norm}", "test %": shown, "spread": spread, "ok": ok}


def photos(device):
    """On `imagenet-sample` under the data's root: ten classes with 25 training photos each."""
    path = f"dataset.path={data_root(None) / 'imagenet-sample'}"
    fit, held_out = accuracies(device, *PHOTOS, path, splits=("train", "test"))
    ok = fit >= LEAST_FIT and held_out >= LEAST_HELD_OUT
    yield {"case": "the ImageNet network", "train %": fit, "test %": held_out, "ok": ok}
