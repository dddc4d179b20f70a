"""A run's folder: one run, one process at a time, and no file ever half written."""

import hashlib
import json
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout
from safetensors import SafetensorError

from bayesnas.errors import UserError
from bayesnas.runs.config import StoredRun, as_config, difference, identity
from bayesnas.runs.resume import ATTEMPT, RUNS, Attempt
from bayesnas.settings import Checked

RESULT_FORMAT = 1


@dataclass(frozen=True)
class ModelPrint:
    """What identifies the model that a run starts from.

    Older runs recorded only what was `given`, so `fits` looks at what such a folder holds.
    """

    given: str = ""  # its weights or its cells
    built: str = ""  # what the user's function makes
    fits: Callable[[Path], bool] = lambda _: True


class RunFolder:
    def __init__(
        self, name: str, settings: Checked, data: str = "", model: ModelPrint | None = None
    ) -> None:
        """`data` is a text that changes with the data. Make the folder before any slow work."""
        self._attempt = ATTEMPT.get() or Attempt()
        self._data, self._model = data, model or ModelPrint()
        self.config: dict[str, Any] = {
            "command": name,
            **as_config(settings),
            "typed": self._attempt.record,
            "data_sha256": _sha256(data),
            "model_sha256": _sha256(self._model.given + self._model.built),
        }
        out = self.config["out"]
        self.path = Path(out).expanduser() if out else self._earlier() or self._named_for_itself()
        self._attempt.settled = True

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
            for note in self._attempt.notes:
                print(note, file=sys.stderr)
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

    def write_folder(self, name: str, *writers: Callable[[Path], object]) -> None:
        """Each of `writers` puts files into a folder, which gets its name once it is complete."""
        partial = self.path / f".{name}.partial"
        try:
            shutil.rmtree(partial, ignore_errors=True)
            for write in writers:
                write(partial)
            shutil.rmtree(self.path / name, ignore_errors=True)  # an interrupted run's
            partial.replace(self.path / name)
        except (OSError, SafetensorError) as error:
            shutil.rmtree(partial, ignore_errors=True)
            cause = getattr(error, "strerror", None) or error
            raise UserError(
                f"Cannot write {self.path / name}: {cause}. "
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

    def _earlier(self) -> Path | None:
        """The run of this command on these inputs, whatever the defaults were then."""
        attempt = self._attempt
        alike = [run for run in attempt.runs if not self._other_settings(run)]
        for run in alike:
            if not self._other_inputs(run):
                attempt.notes.clear()
                return run.path
        if alike and not attempt.notes:
            attempt.notes.append(
                f"This is not the run in {alike[0].path}, as {self._other_inputs(alike[0])}."
            )
        if not attempt.last:
            raise UserError("No stored run has these settings and inputs.")
        return None

    def _named_for_itself(self) -> Path:
        config = self.config
        digest = _sha256(json.dumps([identity(config), config["model_sha256"], self._data]))
        return RUNS / f"{config['command']}-{config['dataset']['name'] or 'table'}-{digest[:8]}"

    def _check_owner(self) -> None:
        if (run := StoredRun.read(self.path)) is None:
            if any(not entry.name.startswith(".") for entry in self.path.iterdir()):
                raise UserError(f"{self.path} holds other files: set out= to a new folder.")
        elif cause := self._other_settings(run) or self._other_inputs(run):
            raise run.refusal(cause)

    def _other_settings(self, run: StoredRun) -> str | None:
        theirs, ours = (
            {"command": config.get("command"), **identity(config)}
            for config in (run.config, self.config)
        )
        return difference(theirs, ours)

    def _other_inputs(self, run: StoredRun) -> str | None:
        data, model = "the data have changed", "the model has changed"
        if run.typed is not None:
            causes = {"data_sha256": data, "model_sha256": model}
            return next((causes[k] for k in causes if run.config.get(k) != self.config[k]), None)
        # An older run has one digest for both.
        given = self._model.given
        if run.config.get("inputs_sha256", _sha256("")) != _sha256(given + self._data):
            return "the data or the model have changed" if given else data
        return None if self._model.fits(run.path) else model


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
