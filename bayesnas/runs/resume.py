"""Which stored run a command line belongs to, and the settings that it takes from that run.

What is not typed comes from the run, so a default that has changed since never gets in the way.
Nothing here imports PyTorch.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import yaml
from omegaconf.errors import OmegaConfBaseException

from bayesnas.errors import UserError
from bayesnas.runs.config import BEFORE, CONF, StoredRun, Values, difference, identity

RUNS = Path("runs")
NAMED_BY = {"model": "model.kind", "dataset": "dataset.name", "space": "space.name"}
_OPEN: tuple[object, ...] = (None, [])  # a command may fill these in from its inputs
# Without out=, these come from the command or from the run that it builds on, as they do today.
_SUBJECT = (*NAMED_BY.values(), "dataset.path")


@dataclass(frozen=True)
class CommandLine:
    name: str
    out: str | None
    values: Values  # as today's defaults complete it
    defaults: Values  # of the settings themselves, without any preset or model
    keys: set[str]  # those that were typed
    choices: dict[str, str]  # the file picked for each of `preset`, `model` and so on

    @property
    def typed(self) -> Values:
        keys = {NAMED_BY.get(key, key) for key in self.keys}
        return {key: value for key, value in self.values.items() if key in keys}

    @property
    def record(self) -> Values:
        preset = self.choices["preset"]
        return self.typed | ({} if preset == "default" else {"preset": preset})


@dataclass
class Attempt:
    """One reading of a command line, which its `RunFolder` settles once the inputs are read.

    `runs` are those that it may continue. If none has these inputs, only a `last` one starts anew.
    """

    record: Values = field(default_factory=dict)
    taken: Values = field(default_factory=dict)
    runs: list[StoredRun] = field(default_factory=list)
    last: bool = True
    notes: list[str] = field(default_factory=list)  # for the user; all attempts share them
    settled: bool = False


ATTEMPT: ContextVar[Attempt | None] = ContextVar("attempt", default=None)


def resume_or_start(line: CommandLine, run: Callable[[Values], None]) -> None:
    """Call `run` with the values that replace today's defaults."""
    for attempt in [_named(line, Path(line.out).expanduser())] if line.out else _unnamed(line):
        token = ATTEMPT.set(attempt)
        try:
            return run(attempt.taken)
        except (UserError, OmegaConfBaseException):
            if attempt.last or attempt.settled:
                raise
        finally:
            ATTEMPT.reset(token)


def _named(line: CommandLine, path: Path) -> Attempt:
    run = StoredRun.read(path)
    if run is None or run.config.get("command") != line.name:
        return Attempt(line.record)
    theirs, typed = _completed(run, line), line.typed
    if (run.typed or {}).get("preset") != (preset := line.choices["preset"]):
        # Unless the run had this preset too, to type it is to type its settings.
        former = _former_defaults(line, run) if run.typed is None else {}
        keys = identity(yaml.safe_load((CONF / line.name / f"{preset}.yaml").read_bytes()))
        typed |= {key: line.values[key] for key in keys if theirs[key] != former.get(key, ...)}
    if cause := difference(theirs, _definite(typed)):
        raise run.refusal(cause)
    taken = _changes(line, {key: value for key, value in theirs.items() if key not in typed})
    shown = [f"{key}={value}" for key, value in taken.items() if line.values[key] not in _OPEN]
    return Attempt(line.record, taken, notes=[f"From the run: {' '.join(shown)}"] if shown else [])


def _unnamed(line: CommandLine) -> list[Attempt]:
    """One attempt for each set of defaults that this command has run under, and today's last."""
    fresh = Attempt(line.record)
    attempts = [fresh]
    for run in _unnamed_runs(line.name):
        if (taken := _taken_by_same_command(line, run)) is None:
            continue
        if all(attempt.taken != taken for attempt in attempts):
            attempts.insert(-1, Attempt(line.record, taken, last=False, notes=fresh.notes))
        next(attempt for attempt in attempts if attempt.taken == taken).runs.append(run)
    return attempts


def _unnamed_runs(name: str) -> Iterator[StoredRun]:
    """The newest first."""
    files = RUNS.glob(f"{name}-*-{'[0-9a-f]' * 8}/config.yaml")
    for file in sorted(files, key=lambda file: -file.stat().st_mtime):
        with suppress(UserError):  # a damaged run may well be another command's
            if (run := StoredRun.read(file.parent)) and run.config.get("command") == name:
                yield run


def _taken_by_same_command(line: CommandLine, run: StoredRun) -> Values | None:
    """None if another command line made the run."""
    theirs, typed = _completed(run, line), line.typed
    untyped = {key: theirs[key] for key in theirs if key not in typed and key not in _SUBJECT}
    if run.typed is not None:
        return _changes(line, untyped) if run.typed == line.record else None
    former, stored = _former_defaults(line, run), identity(run.config)
    if difference(stored, former | _definite(typed)) or difference(theirs, _definite(typed)):
        return None
    # A value where the default was open was either typed or filled in. It is left open here, so
    # the run's folder will match only if the command fills it in again.
    for key in (stored.keys() & untyped.keys()) - former.keys():
        if stored[key] not in _OPEN:
            untyped[key] = [] if line.defaults[key] == [] else None
    return _changes(line, untyped)


def _completed(run: StoredRun, line: CommandLine) -> Values:
    """The run's value for each of today's settings."""
    values = line.defaults | BEFORE | identity(run.config)
    return {key: values[key] for key in line.values}


def _former_defaults(line: CommandLine, run: StoredRun) -> Values:
    """The definite values that `line` had in the days of a run without a record."""
    holds = {"", *(f"{group}={choice}" for group, choice in line.choices.items())}
    values: Values = {}
    for title, block in _former_blocks().items():
        name, _, condition = title.partition(" ")
        lacks = condition.startswith("-") and condition[1:] not in run.config
        if name == line.name and (condition in holds or lacks):
            values |= block
    values |= line.typed
    for key, value in values.items():
        if isinstance(value, str) and value.startswith("${"):
            values[key] = values.get(value[2:-1])
    return _definite(values)


@cache
def _former_blocks() -> dict[str, Values]:
    return yaml.safe_load((CONF / "former_defaults.yaml").read_bytes())


def _definite(values: Values) -> Values:
    return {key: value for key, value in values.items() if value not in _OPEN}


def _changes(line: CommandLine, values: Values) -> Values:
    return {key: value for key, value in values.items() if value != line.values[key]}
