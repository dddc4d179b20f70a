"""A copy of a model that a file can hold, and names for what it takes and returns."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from typing import Any

import torch
from torch import Tensor, nn

from bayesnas.graph.precision import readable_switches
from bayesnas.modules import copy_model, named_tensors
from bayesnas.task.batch import Batch, tensors_in
from bayesnas.task.forms import Parameters


def portable(model: nn.Module) -> nn.Module:
    """In eval mode on the CPU, in float32 at least, returning only tensors, dicts and tuples."""
    model = copy_model(model, share_weights=True).eval()
    for tensor in named_tensors(model).values():
        tensor.data = on_cpu(tensor.data)
    for module in model.modules():
        config: Any = getattr(module, "config", None)
        if getattr(config, "use_cache", False):
            config.use_cache = False
    # A wrapper would change the parameters' names.
    model.register_forward_hook(lambda _, __, outputs: _plain(outputs))
    return model


def on_cpu(tensor: Tensor) -> Tensor:
    """A contiguous copy, since a view would be saved with all that it is a view of."""
    half = tensor.dtype in (torch.float16, torch.bfloat16)
    dtype = torch.float32 if half else tensor.dtype
    return tensor.detach().to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)


@contextmanager
def plain_layers() -> Iterator[None]:
    """PyTorch's fused transformer layers have no ONNX form, and autocast would be recorded."""
    fused = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast("cpu", enabled=False),
            readable_switches(),
        ):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fused)


def input_names(model: nn.Module, example: Batch) -> list[str]:
    """Those of `forward`'s parameters, or `inputs` for a lone tensor."""
    if len(example.inputs()) == 1 and not example.kwargs:
        return ["inputs"]
    known = Parameters(model).names
    names = [known[i] if i < len(known) else f"inputs_{i}" for i in range(len(example.args))]
    return _names(dict(zip(names, example.args, strict=True)) | example.kwargs, "")


def output_names(outputs: Any, lone: str, taken: list[str]) -> list[str]:
    names = _names(outputs, "" if isinstance(outputs, Mapping) else "outputs")
    names = [lone] if isinstance(outputs, Tensor) else names
    return [f"{name}_out" if name in taken else name for name in names]


def _names(value: Any, stem: str) -> list[str]:
    if isinstance(value := _plain(value), Tensor):
        return [stem]
    items = value.items() if isinstance(value, dict) else enumerate(value)
    places = ((f"{stem}_{key}" if stem else str(key), item) for key, item in items)
    return [name for place, item in places if tensors_in(item) for name in _names(item, place)]


def _plain(value: Any) -> Any:
    """Without what holds no tensor. A class of the model's library could not be loaded."""
    if is_dataclass(value) and not isinstance(value, Mapping):
        value = {item.name: getattr(value, item.name) for item in fields(value)}
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items() if tensors_in({key: item})}
    if isinstance(value, list | tuple):
        return tuple(_plain(item) for item in value if tensors_in(item))
    return value
