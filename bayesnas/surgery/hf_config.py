"""Read and change the numbers in a Hugging Face config, and build the model that it describes.

An entry's name is dotted, as in `text_config.intermediate_size` or `hidden_sizes.2`.
"""

import copy
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

HEAD_SIZE = "head_dim"
"""Many families derive it from the number of heads, unless the config has it."""


def configured_modules(model: nn.Module) -> dict[str, Any]:
    """The outermost Hugging Face models in `model`, by path."""
    # Without this import there can be none.
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    found: dict[str, Any] = {}
    for path, module in model.named_modules():
        if isinstance(module, base) and not any(lies_in(path, outer) for outer in found):
            found[path] = module
    return found


def lies_in(name: str, path: str) -> bool:
    return not path or f"{name}.".startswith(f"{path}.")


def entries_of(config: Any, prefix: str = "") -> dict[str, int | None]:
    """Those that could be sizes: whole numbers, and None, which may stand for a derived one."""
    found: dict[str, int | None] = {}
    if not hasattr(config, HEAD_SIZE):
        found[prefix + HEAD_SIZE] = None
    for name, value in vars(config).items():
        if name.startswith("_") or name.endswith("_id"):
            continue
        if hasattr(value, "sub_configs"):
            found |= entries_of(value, f"{prefix}{name}.")
        elif isinstance(value, list | tuple):
            found |= {f"{prefix}{name}.{i}": x for i, x in enumerate(value) if type(x) is int}
        elif value is None:
            found[prefix + name] = None
        elif type(value) is int or (type(value) is float and value.is_integer()):
            found[prefix + name] = int(value)
    return found


def set_entry(config: Any, name: str, value: int) -> None:
    first, _, rest = name.partition(".")
    held: Any = getattr(config, first, None)
    if rest.isdigit():
        setattr(
            config, first, type(held)(value if i == int(rest) else x for i, x in enumerate(held))
        )
    elif rest:
        set_entry(held, rest, value)
    else:
        setattr(config, first, float(value) if isinstance(held, float) else value)


def rebuilt(model: Any, entries: Mapping[str, int]) -> nn.Module | None:
    """What `from_pretrained` would build with these changes, on the meta device, if anything."""
    try:
        with _quiet():
            config = copy.deepcopy(model.config)
            for name, value in entries.items():
                set_entry(config, name, value)
            config = type(config).from_dict(config.to_dict())
            with torch.device("meta"):
                return type(model)(config)
    except Exception:  # each family refuses a config in its own way
        return None


@contextmanager
def _quiet() -> Iterator[None]:
    logging = sys.modules["transformers"].logging
    verbosity = logging.get_verbosity()
    try:
        logging.set_verbosity(logging.CRITICAL)
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.set_verbosity(verbosity)
