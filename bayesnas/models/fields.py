"""Reading the fields of an architecture file. `where` is the path to `data`, for messages."""

from typing import Any

from bayesnas.errors import UserError


def typed(data: Any, where: str, key: str, kind: type) -> Any:
    if not isinstance(data, dict) or key not in data:
        raise UserError(f"{where}{key} is missing")
    if type(data[key]) is not kind:
        raise UserError(f"{where}{key} must be of type {kind.__name__}")
    return data[key]


def optional(data: Any, where: str, key: str, kind: type) -> Any:
    return None if data.get(key) is None else typed(data, where, key, kind)


def counted(data: Any, where: str, key: str, least: int, most: int) -> int:
    if not least <= (value := typed(data, where, key, int)) <= most:
        raise UserError(f"{where}{key} is {value}, outside {least} to {most}")
    return value
