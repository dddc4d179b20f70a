"""A run's folder: one run, one process at a time, and no file ever half written."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from bayesnas.errors import UserError
from bayesnas.runs.command import as_config
from bayesnas.settings import Checked

RESULT_FORMAT = 1
# A run may resume with other values for these.
_INCIDENTAL = {
    "out",
    "data_root",
    "device",
    "devices",
    "precision",
    "calibration",
    "cuda_graphs",
    "dataset.download",
    "dataset.memory",
}


class RunFolder:
    def __init__(self, name: str, settings: Checked, inputs: str = "") -> None:
        """`inputs` is the content of any file that the run depends on."""
        self.config: dict[str, Any] = {"command": name, **as_config(settings)}
        if inputs:
            self.config["inputs_sha256"] = hashlib.sha256(inputs.encode()).hexdigest()
        digest = hashlib.sha256(json.dumps(_identity(self.config)).encode()).hexdigest()
        data = self.config["dataset"]["name"] or "table"
        default = Path("runs", f"{name}-{data}-{digest[:8]}")
        self.path = Path(self.config["out"] or default).expanduser()

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold the folder, if it is empty or this same run's."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._check_owner()
            lock = FileLock(self.path / ".lock").acquire(timeout=0)
        except Timeout as error:
            raise UserError(f"Another run is using {self.path}: wait, or set out=.") from error
        except OSError as error:
            raise UserError(f"Cannot use {self.path}: {error.strerror}. Set out=.") from error
        with lock:
            self._check_owner()
            if not (self.path / "config.yaml").exists():
                self.write("config.yaml", yaml.safe_dump(self.config, sort_keys=False).encode())
            yield

    def write(self, name: str, content: bytes) -> None:
        """Replace a file all at once, or leave it as it was."""
        partial = self.path / f".{name}.partial"
        try:
            with partial.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(self.path / name)
        except OSError as error:
            partial.unlink(missing_ok=True)
            raise UserError(
                f"Cannot write {self.path / name}: {error.strerror}. "
                "Once that is mended, the same command resumes the run."
            ) from error

    def finish(self, result: dict[str, Any]) -> None:
        """`result.json` is written last, and marks the run as finished."""
        text = json.dumps({"format": RESULT_FORMAT, **result}, indent=2) + "\n"
        self.write("result.json", text.encode())

    def result(self) -> dict[str, Any] | None:
        file = self.path / "result.json"
        if not file.exists():
            return None
        try:
            result = json.loads(file.read_bytes())
            version = result["format"]
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(
                f"{file} is damaged: delete it, and the run writes it again."
            ) from error
        if version != RESULT_FORMAT:
            raise UserError(f"{file} has format {version}, not {RESULT_FORMAT}: upgrade BayesNAS.")
        return result

    def _check_owner(self) -> None:
        file = self.path / "config.yaml"
        if not file.exists():
            if any(not entry.name.startswith(".") for entry in self.path.iterdir()):
                raise UserError(f"{self.path} holds other files: set out= to a new folder.")
            return
        try:
            theirs = _identity(yaml.safe_load(file.read_bytes()))
        except (yaml.YAMLError, AttributeError) as error:
            raise UserError(f"{file} is damaged: set out= to a new folder.") from error
        ours = _identity(self.config)
        # A setting that only one side has came with another release.
        for key in [key for key in ours if key in theirs or key == "command"]:
            if ours[key] != theirs.get(key):
                raise UserError(
                    f"{self.path} holds a different run ({key} is {theirs.get(key)} there, "
                    f"{ours[key]} here): set out= to a new folder."
                )


def _identity(config: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """The settings that make a run what it is, by dotted key."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, dict):
            flat |= _identity(value, f"{prefix}{key}.")
        elif f"{prefix}{key}" not in _INCIDENTAL:
            flat[f"{prefix}{key}"] = value
    return flat
