"""Check that parsed JSON has an expected structure, and name the first place where it has not.

A schema is `str`, `int` (never negative), `None`, `[schema]` for a list, `Entries`, `Exactly`,
or a tuple of schemas of different types, any of which will do.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from bayesnas.errors import UserError

LARGEST = 2**40
_NAMES = {str: "text", int: "a whole number", type(None): "null", list: "a list", dict: "an object"}


class Exactly(dict[str, Any]):
    """An object with exactly these keys, each with its own schema."""


@dataclass(frozen=True)
class Entries:
    """An object with any of the `keys`, or any keys at all, whose `values` have one schema."""

    values: Any
    keys: Collection[str] | None = None


def check(value: Any, schema: Any, where: str = "") -> None:
    options = {_type_of(x): x for x in (schema if isinstance(schema, tuple) else [schema])}
    if type(value) not in options:
        raise UserError(f"{where} must be {' or '.join(_NAMES[kind] for kind in options)}")
    schema, prefix = options[type(value)], f"{where}.".removeprefix(".")
    if schema is int and not 0 <= value <= LARGEST:
        raise UserError(f"{where} is out of range")
    if isinstance(schema, list):
        for index, item in enumerate(value):
            check(item, schema[0], f"{where}[{index}]")
    elif isinstance(schema, Exactly):
        if odd := sorted(schema.keys() ^ value.keys()):
            raise UserError(f"{prefix}{odd[0]} is {'missing' if odd[0] in schema else 'unknown'}")
        for key, item in value.items():
            check(item, schema[key], prefix + key)
    elif isinstance(schema, Entries):
        for key, item in value.items():
            if schema.keys is not None and key not in schema.keys:
                raise UserError(f"{prefix}{key} is unknown")
            check(item, schema.values, prefix + key)


def _type_of(schema: Any) -> type:
    if isinstance(schema, Exactly | Entries):
        return dict
    return schema if isinstance(schema, type) else type(schema)
