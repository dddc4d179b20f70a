"""What a built-in space provides, and the parts that several share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from itertools import groupby
from typing import Any, ClassVar

from torch import Tensor, nn

from bayesnas.errors import UserError
from bayesnas.models.choice import Choice, Edge, mix
from bayesnas.models.links import Cells, Layout, Link, decision_name
from bayesnas.models.operations import OPERATIONS, State

STAGES = 3
ONE_HEAD = {"lr": 0.1, "drop_path": 0.0, "auxiliary": 0.0}


class Body(nn.Module):
    """A network up to its last feature map. It returns that, and the auxiliary head's."""

    width: int
    auxiliary_width: int | None = None


class Space(ABC):
    """The class attributes are defaults: of the supernet, and of the network to train."""

    nodes: int
    operations: tuple[str, ...]
    supernet_cells: int
    cells: int
    channels: int
    proxy = True  # whether found cells can be stacked deeper than they were searched
    recipe: ClassVar[dict[str, Any]] = {}  # the training settings that differ from DARTS's

    @abstractmethod
    def dense(self, layout: Layout, nodes: int, operations: Sequence[str]) -> Cells:
        """Every candidate on every edge."""

    @abstractmethod
    def check(self, cells: Cells, layout: Layout) -> None:
        """Name the field that cannot be built."""

    @abstractmethod
    def body(self, cells: Cells, layout: Layout, *, searching: bool) -> Body: ...

    @abstractmethod
    def notation(self, cells: Cells) -> Any:
        """The cells as this space's literature writes them."""

    def usual_params(self, dense: float) -> float | None:
        """The budget where none is given."""
        return None


class Graph(nn.ModuleList):
    """A cell's edges. Each node that is not an input sums those that enter it."""

    def __init__(
        self,
        kind: str,
        links: Sequence[Link],
        channels: int,
        *,
        outputs: Collection[int],
        most: int | None,
        affine: bool,
        stride: Callable[[int], int] = lambda source: 1,
    ) -> None:
        super().__init__()
        for (target, source), same in groupby(links, lambda link: (link.target, link.source)):
            candidates = {
                link.operation: OPERATIONS[link.operation](channels, stride(source), affine)
                for link in same
            }
            edge = Edge(kind, source, target, target in outputs)
            name = decision_name(kind, source, target)
            self.append(Choice(candidates, name=name, most=most, edge=edge))

    def forward(self, *inputs: Tensor) -> dict[int, Tensor]:
        """The value of every node that is fed."""
        states = dict(enumerate(map(State, inputs)))
        live: list[Any] = [choice for choice in self if choice.candidates]
        for node, entering in groupby(live, lambda choice: choice.edge.target):
            states[node] = State(mix([(c, states[c.edge.source]) for c in entering]))
        return {node: state.value for node, state in states.items()}


def every_link(inputs: int, nodes: int, operations: Sequence[str]) -> tuple[Link, ...]:
    if not operations or len(operations) != len(set(operations) & set(OPERATIONS)):
        raise UserError(
            f"space.operations={list(operations)} must list, once each, some of "
            f"{', '.join(OPERATIONS)}."
        )
    edges = [
        (source, target) for target in range(inputs, inputs + nodes) for source in range(target)
    ]
    return tuple(Link(name, *edge) for edge in edges for name in operations)


def check_kinds(cells: Cells, kinds: Sequence[str]) -> None:
    if missing := [kind for kind in kinds if kind not in cells]:
        raise UserError(f"cells.{missing[0]} is missing")
    if unknown := [kind for kind in cells if kind not in kinds]:
        raise UserError(f"cells.{unknown[0]} is not a cell of this network")


def check_links(kind: str, links: Sequence[Link], inputs: int) -> None:
    seen = set()
    for index, link in enumerate(links):
        where = f"cells.{kind}[{index}]"
        if link.operation not in OPERATIONS:
            known = ", ".join(OPERATIONS)
            raise UserError(f"{where}.operation is {link.operation!r}, not one of {known}")
        if not 0 <= link.source < link.target:
            raise UserError(f"{where}.source must be a node before its target")
        if link.target < inputs:
            raise UserError(f"{where}.target must be an inner node, {inputs} or above")
        if (key := (link.operation, link.source, link.target)) in seen:
            raise UserError(f"{where} repeats an earlier link")
        seen.add(key)


def check_stages(layout: Layout) -> None:
    if layout.cells % STAGES:
        raise UserError(f"cells is {layout.cells}, but this space needs a multiple of {STAGES}")


def conv_norm(inputs: int, outputs: int, kernel: int, stride: int, padding: int) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, padding, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


def stems(layout: Layout, width: int) -> tuple[nn.Module, nn.Module]:
    """One after the other. For large images they shrink the sides four times, and twice more."""
    inputs = layout.input_shape[0]
    if layout.stem == "small":
        return conv_norm(inputs, width, 3, 1, 1), nn.Identity()
    half = width // 2
    first = conv_norm(inputs, half, 3, 2, 1), nn.ReLU(), conv_norm(half, width, 3, 2, 1)
    return nn.Sequential(*first), nn.Sequential(nn.ReLU(), conv_norm(width, width, 3, 2, 1))
