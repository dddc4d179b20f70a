"""Tiny files and models in place of those that the manual's commands name."""

import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pandas
import pytest
import torch
from PIL import Image
from scipy.io import savemat
from scipy.signal import lfilter
from sklearn.datasets import load_digits

from bayesnas.identify import simulate
from tests.commands.cli import ROOT
from tests.compress import own
from tests.data.files import photos, scenes

CELL = ROOT / "search/cifar10-darts/architecture.json"
OTHER_NAMES = {
    r"dataset=cifar10\b": "dataset=digits",
    "model=(resnet18|lenet5)": "model=lenet300 dataset=digits",
    '"resnet18.a1_in1k", pretrained=True': '"test_resnet"',
    "model.name=resnet50.a1_in1k": "model.name=test_resnet model.pretrained=false",
    r"=imagenet( dataset.path=\w+)?(?=\s)": "=imagenet dataset.path=imagenet dataset.size=72",
}
"""What needs a download, and what runs in its place."""

NETS = """
from tests.compress.own import network as build, segmenter as unet
"""


def _table(columns, file):
    file.parent.mkdir(exist_ok=True)
    if file.suffix == ".mat":
        savemat(file, columns)
    else:
        pandas.DataFrame(columns).to_csv(file, index=False)


def _rates(file):
    x, y = np.random.default_rng(0).uniform(-2, 2, (2, 60))
    _table({"x": x, "y": y, "dx": x * y, "dy": -x}, file)


def _states(file):
    t = np.linspace(0, 10, 200)
    _table({"t": t, "x": np.cos(t), "v": -np.sin(t)}, file)


def _plant(*suffixes):
    def write(file):
        columns = {}
        for seed, (reads, gives) in enumerate(suffixes):
            u, noise = np.random.default_rng(seed).normal(size=(2, 300))
            columns |= {reads: u, gives: lfilter([0, 1], [1, -0.5], u) + 0.05 * noise}
        _table(columns, file)

    return write


def _weights(build, inputs, targets, file):
    torch.manual_seed(0)
    optimizer = torch.optim.Adam((model := build()).parameters(), 0.02)
    for _ in range(40):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs), targets).backward()
        optimizer.step()
    torch.save(model.state_dict(), file)


def _classifier(file):
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    _weights(own.network, images.float() / 16, labels, file)


def _segmenter(file):
    colours = torch.eye(3)[:, :, None, None].expand(-1, -1, 4, 4)
    _weights(own.segmenter, colours, colours.argmax(1), file)


def _hub(name, folder):
    pytest.importorskip("transformers")
    from tests.compress import tiny_hub

    if name == "corpus":
        folder.write_text((" ".join(tiny_hub.FILLERS) + "\n") * 200)
    else:
        getattr(tiny_hub, name)(folder)


def _cell(file):
    file.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(CELL, file)


FILES = {
    "rates.csv": _rates,
    "states.csv": _states,
    "field.csv": lambda file: _table(simulate("fisher_kpp").columns, file),
    "plant.csv": _plant(("u", "y")),
    "sysid/dataBenchmark.csv": _plant(("uEst", "yEst"), ("uVal", "yVal")),
    "sysid/DATAUNIF.csv": _plant(("u11", "z11"), ("u12", "z12")),
    "sysid/dry.mat": _plant(("ue", "ye"), ("uv", "yv")),
    "best.pt": _classifier,
    "unet.pt": _segmenter,
    "camvid": lambda folder: scenes(folder, 24),
    "imagenet": lambda folder: [photos(folder / split, 12) for split in ("train", "val")],
    "photos": photos,
    "photo.png": lambda file: Image.new("L", (8, 8)).save(file),
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": partial(_hub, "classifier"),
    "distilbert/distilgpt2": partial(_hub, "writer"),
    "sst2": partial(_hub, "write_reviews"),
    "corpus.txt": partial(_hub, "corpus"),
    "cell.json": _cell,
    str(CELL.relative_to(ROOT)): _cell,
    "nets:build": lambda _: Path("nets.py").write_text(NETS),
    "nets:unet": lambda _: Path("nets.py").write_text(NETS),
}


def provide(values):
    """Write the files among these values of settings into the working folder."""
    for name in FILES.keys() & set(values):
        if not Path(name).exists():
            FILES[name](Path(name))
