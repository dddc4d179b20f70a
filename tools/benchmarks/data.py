"""How streaming scales with the number of images."""

import os
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from bayesnas.data.load import load_dataset
from bayesnas.data.loader import TrainingLoader
from bayesnas.data.settings import Data
from tools.benchmarks.timing import in_new_process, median_seconds, peak_megabytes

BATCH = 32
CLASSES = 10
CAP_MB = 300  # above the process's peak before it loads data; docs/own-data.md states it
MOST_TIME_RATIO = 11


def write_photos(folder, count):
    """JPEGs of ImageNet's usual size. Links to a few files save the time to make them all."""
    random = np.random.default_rng(0)
    for number in range(CLASSES):
        own = folder / str(number)
        own.mkdir(parents=True)
        coarse = Image.fromarray(random.integers(0, 256, (48, 64, 3), np.uint8))
        coarse.resize((500, 375)).save(own / "0.jpg", quality=90)
        for index in range(1, count // CLASSES):
            os.link(own / "0.jpg", own / f"{index}.jpg")


def stream(folder, device, epochs):
    """Memory is the host's. An epoch only loads, so that no network hides how loading scales."""
    torch.zeros(1, device=device)
    before, start = peak_megabytes("cpu"), time.perf_counter()
    dataset = load_dataset(Data("folder", str(folder), test=0, validation=0, memory=0))
    opening = time.perf_counter() - start
    loader = TrainingLoader(dataset, BATCH, device)
    seconds = median_seconds(lambda: sum(1 for _ in loader), device, 1, warmups=0, calls=epochs)
    return {
        "open s": opening,
        "epoch s": seconds,
        "images/s": len(loader) * BATCH / seconds,
        "peak MB": peak_megabytes("cpu"),
        "added MB": peak_megabytes("cpu") - before,
        "cap MB": CAP_MB,
    }


def run(device, images=640):
    """Yield a row for `images` streamed photos, and for ten times as many."""
    with tempfile.TemporaryDirectory() as scratch:
        rows = []
        for count, epochs in ((images, 5), (10 * images, 1)):
            folder = Path(scratch, str(count))
            write_photos(folder, count)
            rows.append(row := in_new_process(stream, folder, device, epochs))
            ratio = row["epoch s"] / rows[0]["epoch s"]
            ok = row["added MB"] <= CAP_MB and ratio <= MOST_TIME_RATIO
            yield {"case": f"{count:,} streamed photos", **row, "time/first": ratio, "ok": ok}
