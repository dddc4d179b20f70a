"""A checkpoint is a safetensors file, so loading one runs no code."""

import zlib
from pathlib import Path

import safetensors
import safetensors.torch
import torch

from bayesnas.engine.observer import State
from bayesnas.errors import UserError

FORMAT = 2
READABLE = ("1", "2")  # they differ only for a compression, which migrates its own state


def encode(state: State) -> bytes:
    tensors = {
        key: value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for key, value in state.items()
    }
    return safetensors.torch.save(tensors, {"format": str(FORMAT), "crc32": _checksum(tensors)})


def read(path: Path) -> State:
    damaged = f"{path} is damaged: delete it to start this run again, or set out= to a new folder."
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            state = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, OSError) as error:
        raise UserError(damaged) from error
    if metadata.get("format", str(FORMAT)) not in READABLE:
        raise UserError(f"{path} has format {metadata['format']}, not {FORMAT}: upgrade BayesNAS.")
    if metadata.get("crc32") != _checksum(state):
        raise UserError(damaged)
    return state


def _checksum(state: State) -> str:
    total = 0
    for key in sorted(state):
        total = zlib.crc32(key.encode(), total)
        total = zlib.crc32(state[key].flatten().view(torch.uint8).numpy().data, total)
    return str(total)
