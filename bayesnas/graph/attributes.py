"""Follow the whole numbers that modules keep as attributes into the operators that they size."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import nn


class Attribute(NamedTuple):
    """With `item`, one number of a tuple or list."""

    module: str
    name: str
    item: int | None = None


class Traced(int):
    """An attribute's value, or a multiple or a share of some attributes' product."""

    sources: tuple[Attribute, ...]
    exact: bool  # it is the attribute itself
    computed_with = False  # as in `dim ** -0.5`: changing it would change the function

    def __new__(cls, value: int, sources: tuple[Attribute, ...] = (), exact: bool = False) -> Any:
        number = super().__new__(cls, value)
        number.sources, number.exact = sources, exact
        return number

    def __mul__(self, other: Any) -> Any:
        if not isinstance(other, int):
            self.computed_with = True
            return int.__int__(self) * other
        return Traced(int.__mul__(self, other), self.sources + getattr(other, "sources", ()))

    __rmul__ = __mul__

    def __floordiv__(self, other: Any) -> Any:
        quotient = int.__floordiv__(self, other)
        return Traced(quotient, self.sources) if isinstance(quotient, int) else quotient

    def __float__(self) -> float:
        self.computed_with = True
        return int.__float__(self)

    def __pow__(self, other: Any) -> Any:  # type: ignore[override]
        self.computed_with = True
        return int.__int__(self) ** other

    def __truediv__(self, other: Any) -> Any:
        self.computed_with = True
        return int.__int__(self) / other

    def __rtruediv__(self, other: Any) -> Any:
        self.computed_with = True
        return other / int.__int__(self)


@contextmanager
def tracing_attributes(model: nn.Module) -> Iterator[dict[Attribute, Traced]]:
    """Inside, each of the model's whole numbers is a `Traced`."""
    traced: dict[Attribute, Traced] = {}

    def trace(value: Any, attribute: Attribute) -> Any:
        if type(value) in (tuple, list) and value and all(type(item) is int for item in value):
            return type(value)(trace(x, attribute._replace(item=i)) for i, x in enumerate(value))
        if type(value) is int:
            return traced.setdefault(attribute, Traced(value, (attribute,), exact=True))
        return value

    try:
        for path, module in model.named_modules():
            held = vars(module)
            held.update({name: trace(x, Attribute(path, name)) for name, x in held.items()})
        yield traced
    finally:
        for module in model.modules():
            vars(module).update({name: _plain(x) for name, x in vars(module).items()})


def _plain(value: Any) -> Any:
    if type(value) in (tuple, list) and any(isinstance(item, Traced) for item in value):
        return type(value)(map(_plain, value))
    return int.__int__(value) if isinstance(value, Traced) else value


def integers_in(value: Any) -> list[int]:
    """Those among a call's arguments, in order."""
    if isinstance(value, slice):
        value = value.start, value.stop
    if isinstance(value, list | tuple):
        return [number for item in value for number in integers_in(item)]
    return [value] if isinstance(value, int) and not isinstance(value, bool) else []
