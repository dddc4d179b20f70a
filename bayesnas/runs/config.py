"""Settings as a run's `config.yaml` holds them. Nothing here imports PyTorch."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import yaml

from bayesnas.errors import UserError
from bayesnas.settings import Checked, config_key

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel has the folder inside the package, a checkout beside it.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"

Values = dict[str, Any]  # by dotted key

# What a run did before a setting existed, where that is not what the setting's default does.
BEFORE: Values = {"whiten": False, "safeguards": False, "last_norm": False, "dataset.revision": 1}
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
_RECORDS = {"command", "typed", "data_sha256", "model_sha256", "inputs_sha256"}
_MAPPINGS = {"model.arguments"}  # each is one setting, not a group of them


def as_config(settings: Checked) -> dict[str, Any]:
    return {config_key(name): value for name, value in asdict(settings).items()}


def identity(config: dict[str, Any], prefix: str = "") -> Values:
    """The settings that make a run what it is."""
    flat: Values = {}
    for name, value in config.items():
        if (key := f"{prefix}{name}") in _INCIDENTAL | _RECORDS:
            continue
        is_group = isinstance(value, dict) and key not in _MAPPINGS
        flat |= identity(value, f"{key}.") if is_group else {key: value}
    return flat


@dataclass(frozen=True)
class StoredRun:
    path: Path
    config: dict[str, Any]

    @staticmethod
    def read(path: Path) -> "StoredRun | None":
        file = path / "config.yaml"
        try:
            config = yaml.safe_load(file.read_bytes())
        except OSError:
            return None
        except yaml.YAMLError:
            config = None
        if not isinstance(config, dict) or not isinstance(config.get("typed", {}), dict):
            raise UserError(f"{file} is damaged: set out= to a new folder.")
        return StoredRun(path, config)

    @property
    def typed(self) -> Values | None:
        """What its command line said. Older runs have no such record."""
        return self.config.get("typed")

    def refusal(self, cause: str) -> UserError:
        return UserError(f"{self.path} holds a different run ({cause}): set out= to a new folder.")


def difference(theirs: Values, ours: Values) -> str | None:
    """A setting that only one side has came with another release."""
    for key, value in ours.items():
        if theirs.get(key, value) != value:
            return f"{key} is {theirs[key]} there, {value} here"
    return None
