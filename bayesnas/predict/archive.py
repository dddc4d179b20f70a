"""Reading a `model.pt2` without running code from it.

`torch.export.load` unpickles weights, constants and sample inputs, evaluates size expressions
and guards as Python, calls any name under `torch`, and loads compiled libraries. So it is not
used: only JSON and raw tensor bytes are read here. A run's saved form cannot take its place, as
that needs an instance of the model's class, and so the user's code.
"""

import json
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from bayesnas.data.framing import Framing
from bayesnas.data.metrics import MAIN
from bayesnas.errors import UserError
from bayesnas.predict.program import ENUMS, Json, Program, Unsafe
from bayesnas.runs.export import ABOUT, ABOUT_FORMAT, PREPARATION

MAX_UNPACKED_BYTES = 32e9
SCHEMA = 8  # the major version of torch.export's JSON
TENSOR_FOLDERS = ("weights", "constants")
SAMPLE_INPUTS = "data/sample_inputs/model.pt"  # a pickle that every archive has; it is never read
NAME_KEYS = {
    "parameter": "parameter_name",
    "buffer": "buffer_name",
    "tensor_constant": "tensor_constant_name",
}
DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, LookupError, ValueError, TypeError)


@dataclass(frozen=True)
class Exported:
    """`model` takes `values` as a `Dataset` has them, in batches of `shape`, and gives logits,
    or whatever else it `predicts`.

    `parameters` has the name in `model` of each of the exported network's parameters.
    """

    model: Program
    classes: list[str]
    shape: tuple[int, ...]
    values: str
    framing: Framing
    data_fingerprint: str
    parameters: dict[str, str]
    predicts: str = "class"
    columns: tuple[str, ...] = ()


def load_model(path: str | Path) -> Exported:
    """Load the `model.pt2` of a run, or refuse it if it holds more than tensors and operators."""
    file = Path(path, "model.pt2") if Path(path).is_dir() else Path(path)
    try:
        with zipfile.ZipFile(file) as archive:
            return _read(_Members(archive))
    except OSError as error:
        raise UserError(
            f"Cannot read {file}: {error.strerror}. Give a finished train or compress run."
        ) from error
    except Unsafe as error:
        raise UserError(f"{file} is refused, as it could run code: {error}.") from error
    except UserError as error:
        raise UserError(f"{file} {error}.") from error
    except (*DAMAGE, RuntimeError, AttributeError) as error:
        raise UserError(f"{file} is damaged, or is no model.pt2 ({error}).") from error


class _Members:
    """An archive's files, by their paths below its one top folder."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self.archive = archive
        self.entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
        if sum(entry.file_size for entry in archive.infolist()) > MAX_UNPACKED_BYTES:
            raise UserError(f"unpacks to over the limit of {MAX_UNPACKED_BYTES / 1e9:.0f} GB")

    def read(self, name: str) -> bytes:
        return self.archive.read(self.entries[name])

    def json(self, name: str) -> Json:
        return json.loads(self.read(name))


def _read(members: _Members) -> Exported:
    for name in members.entries:
        if name.startswith("data/aotinductor/") or (name.endswith(".pt") and name != SAMPLE_INPUTS):
            raise Unsafe(f"{name} is compiled code or a pickle")
    if f"extra/{ABOUT}" not in members.entries:
        raise UserError("has no class names or preprocessing: BayesNAS did not write it")
    about, program = members.json(f"extra/{ABOUT}"), members.json("models/model.json")
    if (about["format"], program["schema_version"]["major"]) != (ABOUT_FORMAT, SCHEMA):
        raise UserError("has a format that this release cannot read: upgrade BayesNAS")
    if about["values"] == "text":
        raise UserError("takes tokens: give predict the run's folder, which has the tokenizer")
    if about["values"] not in PREPARATION or about.get("predicts", "class") not in MAIN:
        raise ValueError("it takes or gives values of an unknown kind")
    stored = {name: tensor for kind in TENSOR_FOLDERS for name, tensor in _tensors(members, kind)}
    module, inputs, parameters = program["graph_module"], [], {}
    tensors: dict[str, Tensor] = {}
    for spec in module["signature"]["input_specs"]:
        ((kind, content),) = spec.items()
        if kind == "user_input":
            inputs.append(content["arg"]["as_tensor"]["name"])
        else:
            if kind == "parameter":
                parameters[content["parameter_name"]] = str(len(tensors))
            tensors[content["arg"]["name"]] = stored[content[NAME_KEYS[kind]]]
    (input_name,) = inputs
    return Exported(
        Program(module["graph"], tensors, input_name),
        [str(name) for name in about["classes"]],
        tuple(int(side) for side in about["input_shape"]),
        about["values"],
        Framing(**about.get("framing", {})),
        about["data_fingerprint"],
        parameters,
        about.get("predicts", "class"),
        tuple(str(name) for name in about.get("columns", ())),
    )


def _tensors(members: _Members, kind: str) -> list[tuple[str, Tensor]]:
    tensors = []
    for name, payload in members.json(f"data/{kind}/model_{kind}_config.json")["config"].items():
        if payload["use_pickle"]:
            raise Unsafe(f"{name} is a pickle")
        meta, raw = payload["tensor_meta"], members.read(f"data/{kind}/{payload['path_name']}")
        dtype = ENUMS["as_scalar_type"][meta["dtype"]]
        flat = torch.frombuffer(bytearray(raw), dtype=dtype) if raw else torch.empty(0, dtype=dtype)
        sizes, strides = ([size["as_int"] for size in meta[key]] for key in ("sizes", "strides"))
        tensors.append((name, flat.as_strided(sizes, strides, meta["storage_offset"]["as_int"])))
    return tensors
