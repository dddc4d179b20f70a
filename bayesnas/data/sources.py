"""The data sets of classes that are known by name, and class folders."""

import socket
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from bayesnas.data.dataset import Augmentation, Source, Split
from bayesnas.data.ecg import read_ecg
from bayesnas.data.folder import read_folder, read_imagenet
from bayesnas.data.settings import Data
from bayesnas.errors import UserError

DOWNLOAD_TIMEOUT = 20  # seconds of silence


def _digits(root: Path, settings: Data) -> Source:
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = torch.from_numpy(digits.images * (255 / 16)).round().byte()[..., None]
    everything = Split(images, torch.from_numpy(digits.target).long())
    # The set comes with no split, so every fifth sample is the test set.
    is_test = torch.arange(len(images)) % 5 == 0
    classes = [str(name) for name in digits.target_names]
    return Source(classes, everything.subset(~is_test), test=everything.subset(is_test))


def _torchvision(name: str, augmentation: Augmentation, root: Path, settings: Data) -> Source:
    from torchvision import datasets

    kind = getattr(datasets, name)
    timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(DOWNLOAD_TIMEOUT)
    try:
        parts = [kind(root, train=train, download=settings.download) for train in (True, False)]
    except (OSError, RuntimeError, ValueError, AssertionError) as error:
        download = "could not be downloaded" if settings.download else "dataset.download is off"
        raise UserError(
            f"{name} is missing or damaged in {root}, and {download}: set data_root or "
            "BAYESNAS_DATA to the folder that holds it, or try dataset=digits."
        ) from error
    finally:
        socket.setdefaulttimeout(timeout)
    splits = []
    for part in parts:
        images = torch.as_tensor(part.data)
        splits.append(Split(images.reshape(*images.shape[:3], -1), torch.as_tensor(part.targets)))
    return Source(list(parts[0].classes), splits[0], test=splits[1], augmentation=augmentation)


PHOTOS = Augmentation(shift=1 / 8, flip=True, cutout=1 / 2)

SOURCES: dict[str, Callable[[Path, Data], Source]] = {
    "digits": _digits,
    "mnist": partial(_torchvision, "MNIST", Augmentation()),
    "cifar10": partial(_torchvision, "CIFAR10", PHOTOS),
    "cifar100": partial(_torchvision, "CIFAR100", PHOTOS),
    "imagenet": read_imagenet,
    "ecg": read_ecg,
    "folder": read_folder,
}
