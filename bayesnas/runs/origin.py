"""The data that an earlier run was made on, from its `config.yaml`."""

from dataclasses import fields, replace
from pathlib import Path

import yaml

from bayesnas.data.settings import Data
from bayesnas.errors import UserError
from bayesnas.runs.config import BEFORE

# These say what the data are. The rest say how one run used them.
_INHERITED = ("path", "layout", "test", "flip")


def folder_of(path: Path) -> Path:
    """A run is given by its folder, or by a file in it."""
    return path if path.is_dir() else path.parent


def data_of_run(folder: Path) -> tuple[Data, str | None]:
    """The data settings and `data_root`; blank ones where the folder has no `config.yaml`."""
    file = folder / "config.yaml"
    if not file.is_file():
        return Data(), None
    try:
        config = yaml.safe_load(file.read_bytes())
        values = {"revision": BEFORE["dataset.revision"], **config["dataset"]}
        known = {item.name for item in fields(Data)} & values.keys()
        return Data(**{key: values[key] for key in known}), config.get("data_root")
    except (OSError, yaml.YAMLError, TypeError, KeyError, AttributeError) as error:
        raise UserError(f"{file} is damaged: give dataset= and dataset.path=.") from error


def inherit_data(given: Data, earlier: str) -> Data:
    """Fill in `given` from the `earlier` run, if both are of the same data."""
    if given.path is not None:
        return given
    theirs, _ = data_of_run(folder_of(Path(earlier)))
    if given.name != theirs.name:
        return given
    missing = {key: getattr(theirs, key) for key in _INHERITED if getattr(given, key) is None}
    return replace(given, **missing)
