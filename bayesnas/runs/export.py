"""A trained network as a file that needs only PyTorch."""

import copy
import io
import json
from dataclasses import asdict

import torch
from torch import nn

from bayesnas.data.dataset import Dataset
from bayesnas.data.framing import Framing
from bayesnas.data.loader import Standardise
from bayesnas.runs.capture import capture

ABOUT = "about.json"
ABOUT_FORMAT = 1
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
    whole = nn.Sequential(Standardise(dataset), copy.deepcopy(model)).cpu()
    for parameter in whole.parameters():
        parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)
    program = capture(whole, torch.zeros(2, *dataset.shape))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it would carry this machine's paths
    about = {
        "format": ABOUT_FORMAT,
        "classes": dataset.classes,
        "input_shape": dataset.shape,
        "values": dataset.values,
        "preparation": _preparation(dataset),
        "framing": asdict(dataset.framing),
        "built_in": {"mean": dataset.mean.tolist(), "std": dataset.std.tolist()},
        "data_fingerprint": dataset.fingerprint,
    }
    file = io.BytesIO()
    torch.export.save(program, file, extra_files={ABOUT: json.dumps(about)})
    return file.getvalue()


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
