"""A trained network as a file that needs only PyTorch."""

import copy
import io
import json

import torch
from torch import nn

from bayesnas.data.dataset import Dataset
from bayesnas.data.loader import Standardise
from bayesnas.graph.capture import capture


def export_model(model: nn.Module, dataset: Dataset) -> bytes:
    """The bytes of `model.pt2`: on the CPU, for any batch size, taking values from 0 to 1."""
    whole = nn.Sequential(Standardise(dataset), copy.deepcopy(model)).cpu()
    for parameter in whole.parameters():
        parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)
    program = capture(whole, torch.zeros(2, *dataset.shape), any_batch=True)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it would carry this machine's paths
    about = {"classes": dataset.classes, "input_shape": dataset.shape}
    file = io.BytesIO()
    torch.export.save(program, file, extra_files={"about.json": json.dumps(about)})
    return file.getvalue()
