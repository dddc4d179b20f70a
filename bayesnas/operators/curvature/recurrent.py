"""Curvature through time.

A pass first runs without gradients. What it fed back is then the input of an ordinary linear
layer, so the FC rule serves both weights, and only the signal has to be carried through time.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from bayesnas.graph.recurrent_steps import KINDS, Emit, cell
from bayesnas.operators.curvature.base import Call, Rule

aten = torch.ops.aten

WEIGHT = 3  # among the operands of `through_time`


def measured_pass(
    horizon: int | None, emit: Emit, kind: str, driven: Any, weight: Any, bias: Any, state: Any
) -> list[Any]:
    """A `Pass` in operators that have rules. A state's tensors lie side by side."""
    first = emit(aten.cat.default, state, 1)
    fixed = [x if x is None else emit(aten.detach.default, x) for x in (weight, bias, first)]
    states = emit(all_states, driven, *fixed, kind)

    def parts(values: Any) -> list[Any]:
        return [emit(state_part, values, index, KINDS[kind]) for index in range(KINDS[kind])]

    read = parts(emit(aten.slice.Tensor, states, 0, 0, -1, 1))[0]
    maps = emit(aten.cat.default, [driven, emit(aten.linear.default, read, weight, bias)], 2)
    later = parts(emit(through_time, maps, first, states, fixed[0], kind, horizon))
    return [later[0], *(emit(aten.select.int, part, 0, -1) for part in later)]


def state_part(states: Tensor, index: int, count: int) -> Tensor:
    return states.chunk(count, -1)[index]


@torch.no_grad()
def all_states(
    driven: Tensor, weight: Tensor, bias: Tensor | None, first: Tensor, kind: str
) -> Tensor:
    """`[time + 1, batch, state]`, the first included."""
    states = first.new_empty(len(driven) + 1, *first.shape)
    if driven.is_meta:  # only the shape is asked for
        return states
    states[0] = first
    for time, step in enumerate(driven):
        state = states[time].chunk(KINDS[kind], -1)
        fed_back = functional.linear(state[0], weight, bias)
        states[time + 1] = torch.cat(cell(kind, step, fed_back, state), -1)
    return states


def through_time(*operands: Any) -> Tensor:
    """The states after each step, as a function of the two linear `maps` and the `first` state."""
    return _ThroughTime.apply(*operands)


class _ThroughTime(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *operands: Any) -> Tensor:
        ctx.operands = [x.detach() if isinstance(x, Tensor) else x for x in operands]
        return operands[2][1:].clone()

    @staticmethod
    def backward(ctx: Any, v: Tensor) -> tuple[Tensor | None, ...]:
        return *_carry_back(v, 1, *ctx.operands), None, None, None, None


def _carry_back(
    signal: Tensor,
    power: int,
    maps: Tensor,
    first: Tensor,
    states: Tensor,
    weight: Tensor,
    kind: str,
    horizon: int | None,
) -> tuple[Tensor, Tensor]:
    """What reaches `maps` and `first`, with each Jacobian's entries raised to `power`."""
    units, rows, steps = weight.shape[1], len(weight), len(maps)
    slopes, weight = _cell_slopes(maps, states[:-1], kind).pow_(power), weight**power

    def one_step(arriving: Tensor, times: slice) -> tuple[Tensor, Tensor]:
        reached = (slopes[times] * arriving.unflatten(-1, (-1, 1, units))).sum(2).flatten(2)
        at_maps, at_state = reached.tensor_split([2 * rows], -1)
        at_state[..., :units] += at_maps[..., rows:] @ weight
        return at_maps, at_state

    total, at_first = torch.zeros_like(maps), torch.zeros_like(first)
    if horizon is None or horizon >= steps:
        for time in reversed(range(steps)):
            now = slice(time, time + 1)
            total[now], at_state = one_step(signal[now] + at_first, now)
            at_first = at_state[0]
        return total, at_first
    # The signals of all outputs go back together, each by one step a round.
    for age in range(horizon):
        at_maps, at_state = one_step(signal, slice(steps - age))
        total[: steps - age] += at_maps
        at_first, signal = at_first + at_state[0], at_state[1:]
    return total, at_first


@torch.enable_grad()
def _cell_slopes(maps: Tensor, before: Tensor, kind: str) -> Tensor:
    """`[time, batch, result, operand, unit]`: a cell's units do not affect each other."""
    operands = [x.detach().requires_grad_() for x in (maps, before)]
    driven, fed_back = operands[0].chunk(2, -1)
    results = cell(kind, driven, fed_back, operands[1].chunk(KINDS[kind], -1))
    slopes = [
        torch.autograd.grad(result.sum(), operands, retain_graph=True, materialize_grads=True)
        for result in results
    ]
    joined = torch.stack([torch.cat(own, -1) for own in slopes], 2)
    return joined.unflatten(-1, (-1, results[0].shape[-1]))


def _squared(call: Call, h: Tensor, index: int) -> Tensor:
    return _carry_back(h, 2, *call.args)[index]


ALL_STATES = Rule(weights=range(1, 4))
THROUGH_TIME = Rule(_squared, weights=(WEIGHT,))
