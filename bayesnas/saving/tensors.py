"""`weights.safetensors`: a model's tensors, with checksums of them and of their plan."""

import zlib
from collections.abc import Mapping
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from bayesnas.errors import UserError, first_line

WEIGHTS_FILE = "weights.safetensors"
_PLAN_KEY, _TENSORS_KEY = "bayesnas_plan_crc32", "bayesnas_tensors_crc32"


def state_of(model: nn.Module) -> dict[str, Tensor]:
    """The state dict, as the model's own objects. Refuses what safetensors cannot hold."""
    state = model.state_dict(keep_vars=True)
    for name, value in state.items():
        if not isinstance(value, Tensor) or value.is_quantized or value.layout != torch.strided:
            raise UserError(
                f"{name} is not a plain tensor, so it cannot be stored without a pickle. "
                "Save and load a model before you quantise it or make it sparse."
            )
        if nn.parameter.is_lazy(value):
            raise UserError(f"{name} has no shape yet: run the model once.")
        if value.is_meta:
            raise UserError(f"{name} is on the meta device: build the model on a real one.")
    return state


def ties_in(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """For each further name of a tensor, its first."""
    first: dict[int, str] = {}
    names = {name: first.setdefault(id(tensor), name) for name, tensor in tensors.items()}
    return {name: other for name, other in names.items() if name != other}


def write_tensors(file: Path, tensors: Mapping[str, Tensor], plan_checksum: str) -> None:
    plain, seen = {}, set()
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        memory = tensor.untyped_storage().data_ptr()
        plain[name] = tensor.clone() if memory in seen else tensor  # safetensors refuses views
        seen.add(memory)
    checksums = {_PLAN_KEY: plan_checksum, _TENSORS_KEY: _checksum(plain)}
    try:
        safetensors.torch.save_file(plain, file, checksums)
    except KeyError as error:
        raise UserError(f"safetensors cannot hold tensors of the type {error}.") from error


def read_tensors(file: Path, plan_checksum: str) -> dict[str, Tensor]:
    try:
        with safetensors.safe_open(file, "pt") as opened:
            checksums, names = opened.metadata() or {}, opened.keys()
            tensors = {name: opened.get_tensor(name) for name in names}
    except FileNotFoundError as error:
        raise UserError(f"{file} is missing: copy it along with the plan.") from error
    except (safetensors.SafetensorError, OSError) as error:
        raise UserError(f"{file} is damaged or unreadable: {first_line(error)}.") from error
    if checksums.get(_PLAN_KEY) != plan_checksum:
        raise UserError(
            f"{file} was not saved with the plan beside it: one of the two was changed or replaced."
        )
    if checksums.get(_TENSORS_KEY) != _checksum(tensors):
        raise UserError(f"{file} is damaged: its tensors do not match their checksum.")
    return tensors


def has_saved_tensors(file: Path) -> bool:
    """Whether `write_tensors` wrote it."""
    try:
        with safetensors.safe_open(file, "pt") as opened:
            return _PLAN_KEY in (opened.metadata() or {})
    except (safetensors.SafetensorError, OSError):
        return False


def _checksum(tensors: Mapping[str, Tensor]) -> str:
    checksum = 0
    for name in sorted(tensors):
        if (tensor := tensors[name]).numel():
            content = tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)
            checksum = zlib.crc32(content.numpy().data, checksum)
    return str(checksum)
