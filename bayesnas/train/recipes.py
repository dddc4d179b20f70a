"""DARTS's training recipe for CIFAR-10, and what changes for ImageNet."""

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


def recipe(of_space: dict[str, Any], dataset: str | None) -> dict[str, Any]:
    return DARTS | of_space | (IMAGENET if dataset == "imagenet" else {})
