"""Whether the ImageNet network learns, on `imagenet-sample` under the data's root.

That folder has ten classes with 25 training photos each.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from bayesnas.data.load import data_root

FOUND = Path(__file__).resolve().parents[2] / "search/cifar10-darts/architecture.json"
PHOTOS = "dataset=imagenet", "dataset.augment=false", "calibration=0"
RECIPE = "epochs=20", "batch_size=16", "lr=0.025", "lr_decay=0"
LEAST_FIT, LEAST_HELD_OUT = 90, 35


def command(name, *arguments):
    line = [sys.executable, "-m", f"bayesnas.{name}", *arguments]
    return subprocess.run(line, stdout=subprocess.PIPE, check=True).stdout


def photos(device):
    given = f"arch={FOUND}", f"dataset.path={data_root(None) / 'imagenet-sample'}"
    with tempfile.TemporaryDirectory() as out:
        command("train", *given, f"device={device}", f"out={out}", *PHOTOS, *RECIPE)
        fit, held_out = (
            100 * json.loads(command("predict", f"run={out}", f"split={split}"))["accuracy"]
            for split in ("train", "test")
        )
    ok = fit >= LEAST_FIT and held_out >= LEAST_HELD_OUT
    yield {"case": "the ImageNet network", "train %": fit, "test %": held_out, "ok": ok}
