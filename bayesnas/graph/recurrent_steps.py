"""Recurrent layers as functions: one step, one pass over time, and a stack of passes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

aten = torch.ops.aten

KINDS = {"rnn_tanh": 1, "rnn_relu": 1, "gru": 1, "lstm": 2}
"""PyTorch's recurrent operators, and how many tensors each one's state has."""

Emit = Callable[..., Any]
"""`emit(operator, *args)` calls an operator, or adds the call to a graph."""

Pass = Callable[[Any, Any, Any, list[Any]], list[Any]]
"""From what the input drives, `[time, batch, rows]`, the recurrent weight and bias and the first
state, to the outputs followed by the last state.
"""


def cell(kind: str, driven: Tensor, fed_back: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
    """The next state, from the linear maps of the input and of the last output, unit by unit."""
    if kind == "gru":
        (*own, new), (*back, recalled) = driven.chunk(3, -1), fed_back.chunk(3, -1)
        reset, stay = ((a + b).sigmoid() for a, b in zip(own, back, strict=True))
        return [(1 - stay) * (new + reset * recalled).tanh() + stay * state[0]]
    total = driven + fed_back
    if kind == "lstm":
        enter, stay, new, leave = total.chunk(4, -1)
        memory = stay.sigmoid() * state[1] + enter.sigmoid() * new.tanh()
        return [leave.sigmoid() * memory.tanh(), memory]
    return [total.tanh() if kind == "rnn_tanh" else total.relu()]


def recur(
    driven: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    state: list[Tensor] | None,
    kind: str,
    gates: Tensor | None = None,
) -> list[Tensor]:
    """A `Pass`, step by step. `gates`, `[batch, units]`, multiply what is fed back."""
    state, outputs = state or _rest(kind, driven, weight), []
    for step in driven.unbind(0):
        read = state[0] if gates is None else state[0] * gates
        state = cell(kind, step, functional.linear(read, weight, bias), state)
        outputs.append(state[0])
    return [torch.stack(outputs), *state]


def has_passes(args: Sequence[Any]) -> bool:
    """False for a packed sequence, and for an LSTM with projections."""
    if len(args) != 9 or not isinstance(args[3], bool):
        return False
    _, _, weights, has_bias, layers, _, _, bidirectional, _ = args
    return len(weights) == layers * (1 + bidirectional) * (4 if has_bias else 2)


def as_passes(emit: Emit, kind: str, args: Sequence[Any], one_pass: Pass) -> list[Any]:
    """The results of a recurrent operator, from a linear layer and a pass for each of its layers
    and directions.
    """
    x, first, weights, has_bias, layers, dropout, training, bidirectional, batch_first = args
    first, count = first if kind == "lstm" else [first], 4 if has_bias else 2
    x = emit(aten.transpose.int, x, 0, 1) if batch_first else x
    last: list[list[Any]] = []
    for layer in range(layers):
        x = emit(aten.dropout.default, x, dropout, training) if layer and dropout else x
        directions = []
        for reverse in range(1 + bidirectional):
            index = len(last)
            own = [*weights[index * count : (index + 1) * count], None, None]
            read = emit(aten.flip.default, x, [0]) if reverse else x
            driven = emit(aten.linear.default, read, own[0], own[2])
            start = [emit(aten.select.int, part, 0, index) for part in first]
            outputs, *state = one_pass(driven, own[1], own[3], start)
            directions.append(emit(aten.flip.default, outputs, [0]) if reverse else outputs)
            last.append(state)
        x = emit(aten.cat.default, directions, 2) if bidirectional else directions[0]
    x = emit(aten.transpose.int, x, 0, 1) if batch_first else x
    return [x, *(emit(aten.stack.default, list(parts), 0) for parts in zip(*last, strict=True))]


def _rest(kind: str, like: Tensor, weight: Tensor) -> list[Tensor]:
    return [like.new_zeros(like.shape[1], weight.shape[1]) for _ in range(KINDS[kind])]
