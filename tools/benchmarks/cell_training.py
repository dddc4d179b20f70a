"""Whether found cells train reliably, with and without the norm that ends their network."""

import json
import subprocess
import sys
import tempfile

from bayesnas.data.load import data_root, load_dataset
from bayesnas.data.loader import make_loaders
from bayesnas.data.scores import score
from bayesnas.data.settings import Data
from bayesnas.engine.hardware import Hardware
from bayesnas.settings import Network, Training
from bayesnas.train import Architecture, train
from tools.benchmarks.search_quality import FOUND

SHORT = {"epochs": 1, "lr": 0.1, "drop_path": 0, "auxiliary": 0, "network": Network(3, 16)}
PHOTOS = "dataset=imagenet", "epochs=60", "batch_size=16", "lr=0.025", "lr_decay=0", "calibration=0"
MOST_SPREAD, LEAST_FIT, LEAST_HELD_OUT = 1.5, 90, 35


def command(name, *arguments):
    line = [sys.executable, "-m", f"bayesnas.{name}", *arguments]
    return subprocess.run(line, stdout=subprocess.PIPE, check=True).stdout


def seeds(device):
    """One epoch on 16,000 images, as 3 cells of 16 channels."""
    loaders = make_loaders(
        load_dataset(Data("cifar10", limit=16_000)), 64, Hardware(Training(device=device)), cutout=0
    )
    for norm in False, True:
        options, found = SHORT | {"last_norm": norm, "device": device}, []
        for seed in range(3):
            model = train(Architecture.load(FOUND), loaders.train, seed=seed, **options).model
            found.append(100 * score(model, loaders.validation)["accuracy"])
        spread, shown = max(found) - min(found), " ".join(f"{x:.2f}" for x in found)
        ok = spread <= MOST_SPREAD or not norm
        yield {"case": f"last_norm={norm}", "validation %": shown, "spread": spread, "ok": ok}


def photos(device):
    """On `imagenet-sample` under the data's root: ten classes with 25 training photos each."""
    path = f"dataset.path={data_root(None) / 'imagenet-sample'}"
    with tempfile.TemporaryDirectory() as out:
        command("train", f"arch={FOUND}", f"device={device}", f"out={out}", *PHOTOS, path)
        fit, held_out = (
            100 * json.loads(command("predict", f"run={out}", f"split={split}"))["accuracy"]
            for split in ("train", "test")
        )
    ok = fit >= LEAST_FIT and held_out >= LEAST_HELD_OUT
    yield {"case": "the ImageNet network", "train %": fit, "test %": held_out, "ok": ok}
