"""How a pipeline is watched, saved and stopped. The base class does none of these."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

State = dict[str, Tensor]
QUANTITIES = ("gate", "curvature", "variance", "entropy")


def within(state: Mapping[str, Tensor], prefix: str) -> State:
    """The part of `state` under `prefix`."""
    start = prefix + "."
    return {key.removeprefix(start): value for key, value in state.items() if key.startswith(start)}


@dataclass
class CycleReport:
    """One cycle's outcome. The tensors have a value for each group."""

    cycle: int
    gate: Tensor
    curvature: Tensor
    variance: Tensor
    entropy: Tensor
    measured: Tensor  # the groups that were alive when the cycle began
    alive: Tensor

    def pooled(self, pools: Sequence[Tensor]) -> "CycleReport":
        """With a value for each of `pools`: the median over its groups that were measured."""
        pools = [groups[self.measured[groups]] for groups in pools]
        medians: dict[str, Any] = {
            name: torch.stack([getattr(self, name)[groups].median() for groups in pools])
            for name in QUANTITIES
        }
        measured = torch.tensor([len(groups) > 0 for groups in pools])
        alive = torch.stack([self.alive[groups].any() for groups in pools])
        return replace(self, measured=measured, alive=alive, **medians)

    def scalars(self, names: Sequence[str]) -> dict[str, float]:
        """The measured groups' values, tagged `quantity/name`."""
        return {
            f"{quantity}/{name}": value
            for quantity in QUANTITIES
            for name, value, measured in zip(
                names, getattr(self, quantity).tolist(), self.measured.tolist(), strict=True
            )
            if measured
        }


class Stretch(NamedTuple):
    """The steps up to `end`, each of about this `cost`, in any unit of time."""

    end: int
    cost: float
    measures: bool  # whether a cycle follows
    timed: bool = False  # whether the cost is the seconds that a step's passes take


class Observer:
    stop_requested = False
    wants_scores = False  # on the validation data, after every cycle and epoch

    def log(self, line: str) -> None:
        pass

    def progress(self, step: int, total: int) -> None:
        pass

    def expect(self, stretches: Sequence[Stretch]) -> None:
        """After a cycle: the rest of the run."""

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        pass

    def figure(self, step: int, tag: str, draw: Callable[[], object]) -> None:
        """`draw` makes a Matplotlib figure."""

    def checkpoint_due(self) -> bool:
        return False

    def save(self, state: Callable[[], State]) -> None:
        pass

    def restore(self) -> State | None:
        return None
