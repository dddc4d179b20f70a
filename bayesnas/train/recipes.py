"""The published training recipes, where they differ from DARTS's for CIFAR-10."""

from typing import Any

DARTS = {
    "epochs": 600,
    "batch_size": 128,
    "lr": 0.025,
    "lr_decay": 0.0,
    "weight_decay": 3e-4,
    "drop_path": 0.2,
    "auxiliary": 0.4,
    "smoothing": 0.0,
}
ONE_HEAD = {"lr": 0.1, "drop_path": 0.0, "auxiliary": 0.0}
SPACES: dict[str, dict[str, Any]] = {
    "darts": {},
    "tree": ONE_HEAD | {"batch_size": 64},
    "nasbench201": ONE_HEAD
    | {"epochs": 200, "batch_size": 256, "weight_decay": 5e-4, "cutout": 0.0},
}
IMAGENET = {
    "epochs": 250,
    "batch_size": 128,
    "lr": 0.1,
    "lr_decay": 0.97,
    "weight_decay": 3e-5,
    "drop_path": 0.0,
    "smoothing": 0.1,
    "cutout": 0.0,
}
MOBILE: dict[str, Any] = {"cells": 14, "channels": 48}  # the DARTS space's network for ImageNet


def recipe(space: str, dataset: str | None) -> dict[str, Any]:
    return DARTS | SPACES[space] | (IMAGENET if dataset == "imagenet" else {})
