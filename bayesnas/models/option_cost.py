"""What each option adds to the size of a model with choices."""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bayesnas.graph.cost import count_macs, count_params
from bayesnas.graph.latency import milliseconds
from bayesnas.models.choice import Choice, named_choices, narrowed, run_alone
from bayesnas.models.operations import Operation, State
from bayesnas.models.options import Option, Options
from bayesnas.task import Batch

Inputs = tuple[Any, ...]


@dataclass(frozen=True)
class LinearCost:
    """A size that is `base` plus the `costs` of the options that are alive."""

    base: float
    costs: Tensor

    def __call__(self, alive: Tensor) -> float:
        return self.base + self.costs[alive[: len(self.costs)]].sum().item()


class OptionCosts:
    """`model` has every option, and may lie on the meta device with `example`."""

    def __init__(self, model: nn.Module, options: Options, example: Batch) -> None:
        self._options, choices = options, named_choices(model)
        self._members = [
            (Option(name, key), module)
            for name, choice in choices
            for key, module in choice.candidates.items()
        ]
        self.copies = self._total([(option, 1) for option, _ in self._members])
        self.params = self._params(model)

        # One pass with each choice's lightest candidate shows what all its candidates would get.
        # Choices that lie in a candidate get their inputs only if that runs too.
        lightest = {
            name: min(choice.candidates, key=lambda key: count_params(choice.candidates[key]))
            for name, choice in choices
            if choice.candidates
        }
        whole = set(options.parents.values())
        framed = {
            option
            for option in options.all
            if option in whole or option.decision in options.parents or option in lightest.items()
        }
        frame = narrowed(model, lambda *option: option in framed)
        self._calls: list[tuple[Option, _Alone]] = []

        def record(name: str, candidates: nn.ModuleDict, module: nn.Module, given: Inputs) -> None:
            inputs = tuple(x.value if isinstance(x, State) else x for x in given)
            self._calls += [(Option(name, key), _Alone(m, inputs)) for key, m in candidates.items()]

        hooks = [
            c.candidates[lightest[n]].register_forward_pre_hook(partial(record, n, c.candidates))
            for n, c in choices
            if c.candidates
        ]
        try:
            frame_macs = count_macs(frame, example)
        finally:
            for hook in hooks:
                hook.remove()
        macs = self._measure(lambda calls: [count_macs(call, example) for call in calls])
        base = frame_macs - sum(int(macs[options.number[option]]) for option in framed)
        self.macs = LinearCost(base, macs)

    def time(self, inputs: Batch) -> LinearCost:
        """Nanoseconds for a batch like `inputs`, of each option alone. The base is left out."""

        def nanoseconds(calls: list[_Alone]) -> list[int]:
            batched = [call.repeated(inputs.samples) for call in calls]
            return [round(1e6 * time) for time in milliseconds(batched, inputs)]

        return LinearCost(0, self._measure(nanoseconds))

    def _params(self, model: nn.Module) -> LinearCost:
        """Weights that a candidate shares with any other part count as staying."""
        owned = [(option, _outside_choices(module)) for option, module in self._members]
        users = Counter([*_outside_choices(model), *(p for _, own in owned for p in own)])
        costs = self._total(
            [(option, sum(p.numel() for p in own if users[p] == 1)) for option, own in owned]
        )
        return LinearCost(count_params(model) - int(costs.sum()), costs)

    def _measure(self, measure: Callable[[list["_Alone"]], list[int]]) -> Tensor:
        distinct = {call.signature: call for _, call in self._calls}
        values = dict(zip(distinct, measure(list(distinct.values())), strict=True))
        whole = self._total([(option, values[call.signature]) for option, call in self._calls])
        parents, numbers = self._options.parents, self._options.number
        inner = [
            (parents[o.decision], int(whole[n]))
            for o, n in numbers.items()
            if o.decision in parents
        ]
        return (whole - self._total(inner)).clamp(min=0)

    def _total(self, values: list[tuple[Option, int]]) -> Tensor:
        totals = [0] * len(self._options.all)
        for option, value in values:
            totals[self._options.number[option]] += value
        return torch.tensor(totals)


def _outside_choices(module: nn.Module) -> set[nn.Parameter]:
    if isinstance(module, Choice) and not module.decided:
        return set()
    return set(module.parameters(recurse=False)).union(*map(_outside_choices, module.children()))


class _Alone(nn.Module):
    """A candidate on the inputs that it has in its model, whatever this is called with."""

    def __init__(self, candidate: nn.Module, inputs: Inputs) -> None:
        super().__init__()
        self.candidate, self.inputs = candidate, inputs
        # Only our own operations are sure to say all about themselves.
        known = isinstance(candidate, Operation)
        self.signature: Hashable = (repr(candidate), inputs[0].shape) if known else id(self)

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        return run_alone(self.candidate, *self.inputs)

    def repeated(self, batch: int) -> "_Alone":
        inputs = (torch.cat([x] * batch) if isinstance(x, Tensor) else x for x in self.inputs)
        return _Alone(self.candidate, tuple(inputs))
