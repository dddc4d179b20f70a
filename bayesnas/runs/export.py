"""A run's network as a file: its standardisation is built in, and its data are described."""

from dataclasses import asdict
from typing import Any

import torch
from torch import nn

from bayesnas.data.dataset import Dataset
from bayesnas.data.framing import Framing
from bayesnas.data.loader import Standardise
from bayesnas.deploy import export_bytes
from bayesnas.deploy.formats import ABOUT, ABOUT_FORMAT

__all__ = ["ABOUT", "ABOUT_FORMAT", "PREPARATION", "about_data", "export_model", "standardised"]

# What the caller does. The network subtracts the mean and divides by the deviation itself.
PREPARATION = {
    "pixels": "Turn images upright, put them on white, crop them around the centre to the "
    "proportions of input_shape, resize them bilinearly, and scale values to 0..1.",
    "raw": "Pass values as float32, on the scale of the training arrays, in input_shape.",
    "ecg": "Standardise each record, cut it into windows of input_shape, padding with zeros, "
    "and average the windows' probabilities.",
}


def export_model(model: nn.Module, dataset: Dataset) -> bytes:
    """The bytes of `model.pt2`: for the CPU and any batch size, standardisation included."""
    scale = Standardise(dataset)
    noise = torch.randn(2, *dataset.shape, generator=torch.Generator().manual_seed(0))
    batches, about = [scale.mean + scale.std * noise], about_data(dataset)
    content, _ = export_bytes(
        standardised(model, dataset), batches, "pt2", about=about, any_size=False
    )
    return content


def standardised(model: nn.Module, dataset: Dataset) -> nn.Module:
    """For values as the data set has them. It holds `model` itself."""
    return nn.Sequential(Standardise(dataset), model)


def about_data(dataset: Dataset) -> dict[str, Any]:
    return {
        "classes": dataset.classes,
        "input_shape": dataset.shape,
        "values": dataset.values,
        "preparation": _preparation(dataset),
        "framing": asdict(dataset.framing),
        "built_in": {"mean": dataset.mean.tolist(), "std": dataset.std.tolist()},
        "data_fingerprint": dataset.fingerprint,
    }


def _preparation(dataset: Dataset) -> str:
    if (framing := dataset.framing) == Framing():
        return PREPARATION[dataset.values]
    part = "the image" if framing.squash else "the largest part with the proportions of input_shape"
    scale = "scale values to 0..1" if dataset.values == "pixels" else "keep the arrays' scale"
    return (
        f"Turn images upright, put them on white, keep the central {framing.crop_pct:g} of each "
        f"side of {part}, resize that to input_shape by {framing.interpolation} interpolation "
        f"with antialiasing, and {scale}."
    )
