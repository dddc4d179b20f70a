"""The horizon: how many steps back in time a recurrent layer's output is followed."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from bayesnas.errors import UserError
from bayesnas.graph.recurrent_steps import KINDS, as_passes, has_passes
from bayesnas.operators.curvature.recurrent import measured_pass


def check_horizon(horizon: int | None) -> None:
    if horizon is not None and not (isinstance(horizon, int) and horizon >= 1):
        raise UserError(f"horizon must be a whole number of steps, at least 1, not {horizon!r}.")


def nothing_to_limit() -> UserError:
    return UserError(
        "horizon applies to nn.RNN, nn.LSTM and nn.GRU without projections or packed sequences, "
        "and the model calls none: leave it out."
    )


@contextmanager
def limited(horizon: int | None) -> Iterator[None]:
    """For a model that runs itself."""
    if horizon is None:
        yield
        return
    with _Passes(horizon) as passes:
        yield
    if not passes.used:
        raise nothing_to_limit()


class _Passes(TorchFunctionMode):
    def __init__(self, horizon: int) -> None:
        super().__init__()
        self.horizon, self.used = horizon, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kind = getattr(func, "__name__", "").removesuffix(".input")
        if kind not in KINDS or not has_passes(args):
            return func(*args, **kwargs or {})
        self.used, dtype = True, args[2][0].dtype
        # Autocast may have lowered the input and the state, but not the weights.
        given = torch.fx.node.map_aggregate(args[:2], lambda x: x.to(dtype))  # type: ignore[union-attr]
        with torch.autocast(args[0].device.type, enabled=False):
            one_pass = partial(measured_pass, self.horizon, _call, kind)
            return tuple(as_passes(_call, kind, (*given, *args[2:]), one_pass))


def _call(operator: Any, *args: Any) -> Any:
    return operator(*args)
