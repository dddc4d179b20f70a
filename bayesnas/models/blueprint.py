"""How to build a named network, and what it expects of its data."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from bayesnas.errors import UserError
from bayesnas.models.known_classes import Names

Shape = tuple[int, ...]


@dataclass
class Blueprint:
    """`build` takes a sample's shape and the number of classes.

    The rest is what the network expects of its data; where it is None, the data decide.
    """

    build: Callable[[Shape, int], nn.Module]
    shape: Shape | None = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    trained_classes: int | None = None  # with this many, no part of it is untrained
    framing: dict[str, Any] = field(default_factory=dict)  # the fields of a `Framing`
    class_names: Callable[[], Names] = list  # those of the pretrained head


@contextmanager
def building(name: str) -> Iterator[None]:
    """A builder is other people's code, and may download: any failure is the user's to see."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise UserError(f"Cannot build {name}: {type(error).__name__}: {cause}") from error
