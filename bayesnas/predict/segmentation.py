"""Predicted masks as PNG files."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from matplotlib import colormaps
from PIL import Image
from torch import nn
from torch.nn import functional

from bayesnas.data.images import sides_of
from bayesnas.data.loader import Loader
from bayesnas.data.metrics import class_logits
from bayesnas.data.scores import outputs_and_targets
from bayesnas.errors import UserError

COLOURS = colormaps["tab20"]


def write_masks(model: nn.Module, images: Sequence[str], loader: Loader, folder: Path) -> None:
    """Each has its image's size and name. A pixel holds its class, and a palette colours it."""
    palette = COLOURS([n % COLOURS.N for n in range(256)], bytes=True)[:, :3].tobytes()
    outputs = (one for batch, _ in outputs_and_targets(model, loader) for one in batch.split(1))
    for image, name, logits in zip(images, list(_names(images)), outputs, strict=True):
        resized = functional.interpolate(class_logits(logits), sides_of(image), mode="bilinear")
        mask = Image.fromarray(resized[0].max(0).indices.byte().cpu().numpy())
        mask.putpalette(palette)
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        mask.save(folder / name)


def _names(images: Sequence[str]) -> Iterator[Path]:
    """Below the folder that all the images are in."""
    paths = [Path(os.path.abspath(image)) for image in images]
    root, seen = os.path.commonpath([path.parent for path in paths]), Counter[Path]()
    for path in paths:
        seen[name := path.relative_to(root).with_suffix(".png")] += 1
        if seen[name] > 1:
            raise UserError(f"Two images would have the mask {name}: rename {path}.")
        yield name
