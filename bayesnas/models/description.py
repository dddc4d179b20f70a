"""A text that changes when a user's model does, but not when its comments or names do."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from bayesnas.modules import evaluating


@torch.no_grad()
def describe_calls(model: nn.Module, shape: tuple[int, ...]) -> str:
    """Its tensors, and the functions that it calls on samples of `shape`, in both modes."""
    inputs = torch.rand(2, *shape, generator=torch.Generator().manual_seed(0))
    recorder, buffers = _Calls(), [(buffer, buffer.clone()) for buffer in model.buffers()]
    with evaluating(model), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        for training in False, True:
            model.train(training)
            # A model that fails on the data is refused later, with the cause.
            with suppress(Exception), recorder:
                model(inputs.clone())
    for buffer, before in buffers:
        if buffer.shape == before.shape:
            buffer.copy_(before)
    tensors = [(name, list(p.shape), p.requires_grad) for name, p in model.named_parameters()]
    return repr([tensors, recorder.calls])


def describe_values(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> str:
    """The tensors that two builds from one seed agree on: their initialisation, or loaded weights.

    Only a few digits count, as the last bits of random numbers differ between processors.
    """
    same = [x for name, x in first.items() if name in second and x.equal(second[name])]
    return " ".join(f"{x.double().norm():.4g}" for x in same)


class _Calls(TorchFunctionMode):
    """Notes each call that gives a tensor. A tensor goes by its order of appearance."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[str, list[str]]] = []
        # Holding a tensor keeps its id from being used again.
        self._seen: dict[int, tuple[int, Tensor]] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if made := [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]:
            leaves = [x for x in tree_leaves([args, kwargs, made]) if x is not None]
            self.calls.append((getattr(func, "__name__", ""), list(map(self._text, leaves))))
        return result

    def _text(self, value: object) -> str:
        if isinstance(value, Tensor):
            number, _ = self._seen.setdefault(id(value), (len(self._seen), value))
            return f"%{number}{list(value.shape)}"
        if isinstance(value, slice):
            return ":".join(map(self._text, (value.start, value.stop, value.step)))
        plain = isinstance(value, int | float | str | torch.dtype)
        return str(value) if plain else type(value).__name__
