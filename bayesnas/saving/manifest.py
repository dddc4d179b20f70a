"""`plan.json`: what leads from a dense instance to the saved model, apart from the weights."""

import json
import os
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bayesnas.errors import UserError, first_line
from bayesnas.saving.schema import Entries, Exactly, check
from bayesnas.surgery.plan import Plan

PLAN_FILE = "plan.json"
FORMAT = 1
MAX_FILE_BYTES = 1 << 28
MAX_AXES = 16

_SCHEMA = Exactly(
    model=str,
    plan=Exactly(
        kept=Entries(Entries([int], keys=[str(axis) for axis in range(MAX_AXES)])),
        sizes=Entries((int, [int])),
        features=Entries([int]),
        constants=Entries(Exactly(shape=[int], follows=[int], results=(int, None))),
        biases=[str],
        plain=[str],
        shapes=Entries([int]),
        configs=Entries(int),
    ),
    choices=Entries([str]),
    tied=Entries(str),
    transient=[str],
    frozen=[str],
    training=[str],
)


@dataclass
class Manifest:
    """All names are dotted names in the model."""

    model: str  # the name of its class, for messages only
    plan: Plan
    choices: dict[str, list[str]]  # the candidates that each `Choice` has
    tied: dict[str, str]  # for each further name of a tensor, the one that it is stored under
    transient: list[str]  # the buffers outside the state dict, which an instance may lack
    frozen: list[str]  # parameters
    training: list[str]  # the modules that are in training mode

    def to_json(self) -> str:
        """A line for each field: one for each index would make the file ten times as long."""
        entries = {"bayesnas_format": FORMAT, **self._content()}.items()
        lines = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in entries)
        return "{\n" + ",\n".join(lines) + "\n}\n"

    def checksum(self) -> str:
        """Of the content, so that the file may be reformatted."""
        return str(zlib.crc32(json.dumps(self._content(), sort_keys=True).encode()))

    def _content(self) -> dict[str, Any]:
        """Without the plan's empty fields, so that a new kind of cut leaves old files valid."""
        return vars(self) | {"plan": {name: x for name, x in vars(self.plan).items() if x}}

    @staticmethod
    def read(file: Path) -> "Manifest":
        try:
            if file.stat().st_size > MAX_FILE_BYTES:
                raise UserError(f"it is over the limit of {MAX_FILE_BYTES} bytes")
            return _parsed(json.loads(file.read_bytes()))
        except OSError as error:
            raise UserError(
                f"Cannot read {file}: {error.strerror}. Give a folder that bayesnas.save wrote."
            ) from error
        except (ValueError, RecursionError) as error:
            raise UserError(f"{file} is not a valid plan: {first_line(error)}.") from error


def as_folder(given: object) -> Path:
    if not isinstance(given, str | os.PathLike):
        raise UserError(
            f"The folder must be a path, not a {type(given).__name__}: "
            "call save(model, folder) or load(folder, dense_model)."
        )
    return Path(given).expanduser()


def is_saved_plan(file: Path) -> bool:
    """Whether `save` wrote it, in a format that this release can write again."""
    try:
        Manifest.read(file)
    except UserError:
        return False
    return True


def _parsed(data: Any) -> Manifest:
    if not isinstance(data, dict) or "bayesnas_format" not in data:
        raise UserError("bayesnas.save did not write it")
    if (version := data.pop("bayesnas_format")) != FORMAT:
        raise UserError(f"it has format {version!r:.20}, not {FORMAT}; upgrade BayesNAS")
    if isinstance(data.get("plan"), dict):
        data["plan"] = vars(Plan()) | data["plan"]
    check(data, _SCHEMA)
    plan = Plan.from_json(data.pop("plan"))
    for name, axes in plan.kept.items():
        if any(index != sorted(set(index)) for index in axes.values()):
            raise UserError(f"the indices of {name} must rise")
    return Manifest(plan=plan, **data)
