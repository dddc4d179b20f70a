"""An optimiser with its schedule, for parameters that may be cut while it runs."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from bayesnas.engine.observer import State
from bayesnas.errors import UserError, first_line
from bayesnas.settings import Training

MakeOptimizer = Callable[[list[nn.Parameter]], Optimizer]
MakeSchedule = Callable[[Optimizer, int], LRScheduler]
Decay = Callable[[int], float]
"""From a step's number to its learning rate, as a share of the peak."""

MOMENTUM = "momentum_buffer"


def cosine(start: int, end: int) -> Decay:
    return lambda step: (1 + math.cos(math.pi * (step - start) / max(end - start, 1))) / 2


def step_options(settings: Training) -> dict[str, Any]:
    return {name: getattr(settings, name) for name in ("lr", "momentum", "weight_decay")}


def sgd(settings: Training, **changed: float) -> MakeOptimizer:
    return partial(_sgd, step_options(settings) | changed)


def _sgd(options: dict[str, Any], parameters: list[nn.Parameter]) -> Optimizer:
    optimizer = torch.optim.SGD(parameters, fused=True, **options)
    for parameter in parameters:  # the fused step wants all of them or none
        optimizer.state[parameter][MOMENTUM] = torch.zeros_like(parameter)
    return optimizer


def trainable(model: nn.Module, prefix: str = "") -> dict[str, nn.Parameter]:
    return {name: p for name, p in model.named_parameters(prefix) if p.requires_grad}


class Descent:
    """The learning rate follows `decay`, unless there is a user's `schedule` for so many steps."""

    def __init__(
        self,
        named: Mapping[str, nn.Parameter],
        optimizer: MakeOptimizer,
        decay: Decay,
        schedule: tuple[MakeSchedule, int] | None = None,
    ) -> None:
        self.named, self.decay = dict(named), decay
        self.optimizer = _made("optimizer", Optimizer, optimizer, list(named.values()))
        self._peaks = [float(group["lr"]) for group in self.optimizer.param_groups]
        self._scheduler = schedule and _made(
            "schedule", LRScheduler, schedule[0], self.optimizer, schedule[1]
        )
        if isinstance(self._scheduler, ReduceLROnPlateau):
            raise UserError("The schedule steps after every batch, with no metric: use another.")

    @property
    def peak(self) -> float:
        return self._peaks[0]

    def lr(self, step: int) -> float:
        if self._scheduler:
            return float(self.optimizer.param_groups[0]["lr"])
        return self._peaks[0] * self.decay(step)

    def share(self, step: int) -> float:
        """The learning rate as a share of its peak."""
        return self.lr(step) / self._peaks[0] if self._scheduler else self.decay(step)

    def step(self, step: int) -> None:
        if not self._scheduler:
            for group, peak in zip(self.optimizer.param_groups, self._peaks, strict=True):
                group["lr"] = peak * self.decay(step)
        self.optimizer.step()
        if self._scheduler:
            self._scheduler.step()

    def follow(self, named: Mapping[str, Tensor], part: Callable[[str, Tensor], Tensor]) -> None:
        """Go on with the parameters of these names; `part` cuts their state as they were cut."""
        names, states = {p: name for name, p in self.named.items()}, self.optimizer.state
        before = {name: states.pop(p) for name, p in self.named.items() if p in states}
        self.named = {name: named[name] for name in self.named if name in named}  # type: ignore[misc]
        for group in self.optimizer.param_groups:
            group["params"] = [named[names[p]] for p in group["params"] if names[p] in named]
        for name in before.keys() & named.keys():
            states[named[name]] = {
                key: _like(named[name], part(name, value)) if isinstance(value, Tensor) else value
                for key, value in before[name].items()
            }

    def momenta(self) -> State:
        """All the state that the commands' own optimisers have."""
        states = ((name, self.optimizer.state.get(p, {})) for name, p in self.named.items())
        return {name: state[MOMENTUM] for name, state in states if MOMENTUM in state}

    def load_momenta(self, momenta: State) -> None:
        for name, momentum in self.momenta().items():
            if name in momenta:
                momentum.copy_(momenta[name])


def _like(parameter: Tensor, state: Tensor) -> Tensor:
    """Fused optimisers need the parameter's own strides."""
    same = state.shape == parameter.shape
    return torch.empty_like(parameter, dtype=state.dtype).copy_(state) if same else state


def _made(keyword: str, kind: type, factory: Any, *args: Any) -> Any:
    usage = {
        "optimizer": "lambda parameters: torch.optim.AdamW(parameters, 1e-3)",
        "schedule": "lambda optimizer, steps: CosineAnnealingLR(optimizer, steps)",
    }[keyword]
    try:
        made = factory(*args)
    except Exception as error:  # the user's own code ran
        raise UserError(f"{keyword}= must be like `{usage}`: {first_line(error)}") from error
    if not isinstance(made, kind):
        raise UserError(f"{keyword}= must be like `{usage}`, but gives a {type(made).__name__}.")
    if isinstance(made, Optimizer):
        given = {id(parameter) for parameter in args[0]}
        if not all(id(p) in given for group in made.param_groups for p in group["params"]):
            raise UserError("optimizer= must use the parameters that it is given: a copy's.")
    return made
