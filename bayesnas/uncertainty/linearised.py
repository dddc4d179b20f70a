"""The slope of a network's outputs along a change of its weights, by forward-mode derivatives."""

import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from bayesnas.graph.recurrent_steps import KINDS, as_passes, has_passes, recur


def value_and_slope(
    network: Callable[[dict[str, Tensor]], Tensor],
    weights: Mapping[str, Tensor],
    direction: Mapping[str, Tensor],
) -> tuple[Tensor, Tensor]:
    """`f(w)` and `J d`. Fused attention, recurrence and weight norms have no such derivative, so
    they are run as their plain operators."""
    with forward_ad.dual_level(), sdpa_kernel(SDPBackend.MATH):
        with warnings.catch_warnings():  # PyTorch loads its rules through its deprecated compiler
            warnings.filterwarnings("ignore", ".*torch.jit.script")
            duals = {
                name: forward_ad.make_dual(weights[name].detach(), change.to(weights[name]))
                for name, change in direction.items()
            }
        with _Unfused():
            value, slope = forward_ad.unpack_dual(network(duals))
    return value, torch.zeros_like(value) if slope is None else slope


def mirrored(value: Tensor, slopes: Tensor, scale: float, count: int) -> Tensor:
    """`count` draws of `f + J d`, on axis 0: each slope gives two, with opposite signs."""
    steps = scale**0.5 * slopes
    return value + torch.stack([steps, -steps], 1).flatten(0, 1)[:count]


class _Unfused(TorchFunctionMode):
    """Under any such mode, PyTorch's transformer layers also leave their fused path."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kind = getattr(func, "__name__", "").partition(".")[0]
        if kind in KINDS and has_passes(args):
            return tuple(as_passes(_call, kind, args, partial(recur, kind=kind)))
        return (_weight_norm if kind == "_weight_norm" else func)(*args, **kwargs or {})


def _weight_norm(direction: Tensor, length: Tensor, dim: int = 0) -> Tensor:
    return direction * (length / torch.norm_except_dim(direction, 2, dim))


def _call(operator: Any, *args: Any) -> Any:
    return operator(*args)
