"""An `smp.Unet` on CamVid, compressed to half its MACs under a Dice loss with AdamW.

    python -m tools.benchmarks.segmentation DIR [--seeds 0 1 2] [--dense FILE]

`DIR` has `{train,val,test}/{images,masks}/`. The test images only score the results.
"""

import argparse
import sys
import time
from pathlib import Path

import segmentation_models_pytorch as smp
import torch
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset
from torchvision.io import decode_image

from bayesnas.compress import Budget, compress
from tools.benchmarks.table import report

CLASSES = UNLABELLED = 11
SIZE, DENSE_EPOCHS, EPOCHS, LR = (96, 128), 25, 10, 1e-3


class Scenes(Dataset):
    def __init__(self, folder, flip=False):
        def read(kind, mode):
            files = sorted((folder / kind).iterdir())
            images = torch.stack([decode_image(file) for file in files]).float()
            return functional.interpolate(images, SIZE, mode=mode)

        self.images = (read("images", "area") / 255 - 0.45) / 0.225
        self.masks, self.flip = read("masks", "nearest-exact")[:, 0].long(), flip

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        pair = self.images[index], self.masks[index]
        return tuple(x.flip(-1) for x in pair) if self.flip and torch.rand(()) < 0.5 else pair


@torch.no_grad()
def mean_iou(model, scenes):
    counts = torch.zeros(CLASSES**2)
    for images, masks in DataLoader(scenes, 16):
        pairs = CLASSES * masks + model(images).argmax(1)
        counts += pairs[masks != UNLABELLED].bincount(minlength=CLASSES**2)
    counts = counts.view(CLASSES, CLASSES)
    return 100 * float((counts.diag() / (counts.sum(0) + counts.sum(1) - counts.diag())).mean())


def adamw(parameters):
    return torch.optim.AdamW(parameters, LR)


def dense_model(loader, dice, file):
    torch.manual_seed(0)
    known = file is not None and file.exists()
    model = smp.Unet("tu-resnet18", encoder_weights=None if known else "imagenet", classes=CLASSES)
    if known:
        model.load_state_dict(torch.load(file))
        return model.eval()
    optimizer = adamw(model.to(memory_format=torch.channels_last).parameters())
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, DENSE_EPOCHS * len(loader))
    for _ in range(DENSE_EPOCHS):
        for images, masks in loader:
            optimizer.zero_grad()
            dice(model(images), masks).backward()
            optimizer.step()
            schedule.step()
    if file is not None:
        torch.save(model.state_dict(), file)
    return model.eval()


def run(folder, seeds, file):
    loader = DataLoader(Scenes(folder / "train", flip=True), 8, shuffle=True)
    validation, test = Scenes(folder / "val"), Scenes(folder / "test")
    dice = smp.losses.DiceLoss("multiclass", ignore_index=UNLABELLED)
    model = dense_model(loader, dice, file)
    dense = mean_iou(model, test)
    for seed in seeds:
        start = time.process_time()
        result = compress(
            model,
            loader,
            budget=Budget(macs=0.5),
            loss=dice,
            optimizer=adamw,
            score=lambda candidate: mean_iou(candidate, validation),
            epochs=EPOCHS,
            seed=seed,
        )
        small = mean_iou(result.model, test)
        yield {
            "seed": seed,
            "% of MACs": f"{100 * result.macs / result.dense.macs:.2f}",
            "validation mIoU": f"{result.dense.score:.2f} to {result.score:.2f}",
            "test mIoU": f"{dense:.2f} to {small:.2f}",
            "CPU seconds": round(time.process_time() - start),
            "ok": type(result.model) is smp.Unet and small >= dense - 1,
        }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, nargs="*", default=[0, 1, 2])
    parser.add_argument("--dense", type=Path, help="keeps the dense weights for the next run")
    given = parser.parse_args()
    rows = run(given.folder, given.seeds, given.dense)
    sys.exit(not report("U-Net on CamVid", rows, as_json=False))
