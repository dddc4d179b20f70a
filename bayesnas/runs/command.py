"""From the command line to typed settings. Nothing here imports PyTorch, so mistakes show fast."""

import difflib
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import Field, fields, is_dataclass
from functools import partial, reduce
from importlib import import_module
from operator import getitem
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from bayesnas.errors import Stopped, UserError
from bayesnas.runs.config import CONF, Values, as_config, identity
from bayesnas.runs.resume import CommandLine, resume_or_start
from bayesnas.settings import Checked, config_key


def main(name: str, schema: type[Checked]) -> None:
    """Call `bayesnas.NAME.command.run` with the settings. Bad input ends in one line."""
    if {"-h", "--help"} & set(sys.argv[1:]):
        print(_help(name, schema))
        return
    store = ConfigStore.instance()
    store.store("settings", as_config(schema()))
    for preset in _choices(name)["preset"]:
        node = OmegaConf.load(CONF / name / f"{preset}.yaml")
        store.store(preset, node, group="preset", package="_global_")

    def run(config: DictConfig, taken: Values) -> None:
        import_module(f"bayesnas.{name}.command").run(_settings(schema, config, taken))

    def task(config: DictConfig) -> None:
        # Hydra adds a line of its own to any error that leaves a task.
        with _brief_errors():
            line = _command_line(name, schema, config)
            resume_or_start(line, partial(run, config))

    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then leaves the reporting to us
    with _brief_errors():
        _check_keys(name, schema, sys.argv[1:])
        sys.argv[1:] = _with_text_quoted(schema, sys.argv[1:])
        hydra.main(str(CONF), name, version_base="1.3")(task)()


@contextmanager
def _brief_errors() -> Iterator[None]:
    try:
        yield
    except (UserError, HydraException, OmegaConfBaseException) as error:
        _exit(f"error: {_one_line(error)}", 2)
    except (Stopped, KeyboardInterrupt):
        _exit("Stopped. The same command resumes the run.", 130)
    except (OSError, MemoryError, RuntimeError) as error:
        if (advice := _mishap(error)) is None:
            raise
        _exit(f"error: {advice}", 1)


def _mishap(error: Exception) -> str | None:
    """What to say of a failure that is the machine's. PyTorch tells them apart only by text."""
    text = str(error).lower()
    if isinstance(error, MemoryError) or "out of memory" in text or "allocate memory" in text:
        return "Out of memory: lower batch_size, or the size of the network or the images."
    if re.search("connection (closed|reset) by peer|remote process exited", text):
        return "Another process of this run has ended. The same command resumes the run."
    if isinstance(error, OSError) and error.strerror:
        place = f"{error.filename}: " if error.filename else ""
        return f"{place}{error.strerror}. Once that is mended, the same command resumes the run."
    return None


def _settings(schema: type[Checked], config: DictConfig, taken: Values) -> Checked:
    """`taken` are a stored run's values."""
    names = {config_key(item.name): item.name for item in fields(schema)}
    values: Any = OmegaConf.to_container(config, resolve=True)
    for key, value in taken.items():
        *groups, leaf = key.split(".")
        reduce(getitem, groups, values)[leaf] = value
    renamed = {names.get(key, key): value for key, value in values.items()}
    settings: Any = OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(schema), renamed))
    return settings


def _command_line(name: str, schema: type[Checked], config: DictConfig) -> CommandLine:
    job, today = HydraConfig.get(), as_config(_settings(schema, config, {}))
    values, defaults = identity(today), identity(as_config(schema()))
    keys = {override.lstrip("+~").partition("=")[0] for override in job.overrides.task}
    if job.job.config_name != name:  # a file of the user's own is as good as typed
        keys |= {key for key, value in values.items() if value != defaults[key]}
    choices = {"preset": "default"} | dict(job.runtime.choices)
    return CommandLine(name, today["out"], values, defaults, keys, choices)


def _choices(name: str) -> dict[str, list[str]]:
    """The keys that pick a file, with the files that each may pick."""
    defaults: Any = OmegaConf.to_container(OmegaConf.load(CONF / f"{name}.yaml"))
    groups = [key for entry in defaults["defaults"] if isinstance(entry, dict) for key in entry]
    folders = {group: CONF / (name if group == "preset" else group) for group in groups}
    return {key: sorted(file.stem for file in path.glob("*.yaml")) for key, path in folders.items()}


def _keys(settings: Any, prefix: str = "") -> Iterator[tuple[str, Any, Field[Any]]]:
    for item in fields(settings):
        key, value = prefix + config_key(item.name), getattr(settings, item.name)
        if is_dataclass(value):
            yield from _keys(value, key + ".")
        else:
            yield key, value, item


def _check_keys(name: str, schema: type[Checked], arguments: list[str]) -> None:
    """Hydra would suggest adding an unknown key with a plus, which is never what is wanted."""
    choices = _choices(name)
    known = [*choices, *(key for key, _, _ in _keys(schema()))]
    for argument in arguments:
        key, assigned, value = argument.lstrip("+~").partition("=")
        if not assigned or key.startswith(("-", "hydra")):
            continue
        if key not in known:
            close = difflib.get_close_matches(key, known, n=1)
            advice = f"did you mean {close[0]}?" if close else "--help lists the settings."
            raise UserError(f"{key} is not a setting: {advice}")
        if key in choices and not set(value.split(",")) <= set(choices[key]):
            raise UserError(f"{key}={value} is unknown: use one of {', '.join(choices[key])}.")


def _with_text_quoted(schema: type[Checked], arguments: list[str]) -> list[str]:
    """Unquoted, Hydra refuses a path with accents or brackets, and reads `1.10` as `1.1`."""
    texts = {key for key, _, item in _keys(schema()) if item.type in (str | None, Any)}
    sweeps = bool({"-m", "--multirun"} & set(arguments))

    def quoted(argument: str) -> str:
        key, _, value = argument.partition("=")
        if key not in texts or value in ("", "null") or value[0] in "'\"[":
            return argument
        options = value.split(",") if sweeps else [value]
        return f"{key}={','.join(QuotedString(x, Quote.single).with_quotes() for x in options)}"

    return [quoted(argument) for argument in arguments]


def _help(name: str, schema: type[Checked]) -> str:
    rows = [(key, " | ".join(options)) for key, options in _choices(name).items()]
    for key, value, item in _keys(schema()):
        options = item.metadata["choices"]
        text = item.metadata["help"] + (f": {' | '.join(options)}" if options else "")
        shown = "..." if isinstance(value, list) else "null" if value is None else value
        rows.append((f"{key}={shown}", text))
    lines = [f"  {key:28} {text}" for key, text in rows]
    usage = f"usage: python -m bayesnas.{name} [KEY=VALUE ...] [--multirun] [--cfg job]"
    return "\n".join([usage, "", str(schema.__doc__), "", *lines])


def _one_line(error: Exception) -> str:
    if isinstance(error, UserError):
        return " ".join(str(error).split())
    key, cause = getattr(error, "full_key", None), str(error).strip().partition("\n")[0]
    where = f"{config_key(key)}: " if key else ""
    return f"{where}{cause.rstrip('.')}. Write KEY=VALUE as --help shows; quote odd characters."


def _exit(message: str, status: int) -> None:
    print(message, file=sys.stderr)
    raise SystemExit(status)
