"""Reach what each layer reads while the user's own module runs, through the weight's operator."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from bayesnas.graph.recurrent_steps import KINDS, as_passes, has_passes
from bayesnas.operators.products import Spacing
from bayesnas.operators.table import OPERATORS

_PRODUCTS = {name for name, entry in OPERATORS.items() if entry.multiplies}


@dataclass(frozen=True)
class LayerCall:
    """A layer's operator with its flattened arguments, of which the one at `read` is the input."""

    operator: Any
    leaves: list[Any]
    layout: pytree.TreeSpec
    read: int

    def __call__(self, x: Tensor) -> Tensor:
        leaves = [*self.leaves[: self.read], x, *self.leaves[self.read + 1 :]]
        args, kwargs = pytree.tree_unflatten(leaves, self.layout)
        return self.operator(*args, **kwargs)

    @property
    def geometry(self) -> Spacing:
        return Spacing.of(self.operator, *pytree.tree_unflatten(self.leaves, self.layout))


class LayerWatcher(Protocol):
    """Both get the name of the layer's weight."""

    def product(self, name: str, x: Tensor, run: LayerCall) -> Tensor:
        """The layer's result. `run` gives it for `x`, or for anything in its place."""

    def recur(self, name: str, *args: Any) -> list[Tensor]:
        """Run a recurrent pass from the arguments of `recur`."""


class Intercepting(TorchFunctionMode):
    def __init__(self, weights: Mapping[str, Tensor], watcher: LayerWatcher) -> None:
        super().__init__()
        self._names, self._watcher = {id(w): name for name, w in weights.items()}, watcher

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = (
            getattr(func, "__name__", "").partition(".")[0].strip("_")
        )  # an export calls overloads
        if name in _PRODUCTS:
            return self._product(func, *args, **kwargs or {})
        if name in KINDS and has_passes(args) and self._names.keys() & map(id, args[2]):
            return tuple(as_passes(self._step, name, args, partial(self._pass, name)))
        return func(*args, **kwargs or {})

    def _product(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        """The layer reads the tensor before its weight, or after it if there is none before."""
        leaves, layout = pytree.tree_flatten((args, kwargs))
        places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
        for order, place in enumerate(places):
            if name := self._names.get(id(leaves[place])):
                read = places[order - 1 if order else 1]
                call = LayerCall(func, leaves, layout, read)
                return self._watcher.product(name, leaves[read], call)
        return func(*args, **kwargs)

    def _step(self, operator: Any, *args: Any) -> Any:
        is_layer = operator is torch.ops.aten.linear.default
        return self._product(operator, *args) if is_layer else operator(*args)

    def _pass(self, kind: str, driven: Tensor, weight: Tensor, *others: Any) -> list[Tensor]:
        return self._watcher.recur(self._names.get(id(weight), ""), driven, weight, *others, kind)


@contextmanager
def changing_outputs(
    model: nn.Module, changes: Mapping[str, Callable[[Tensor], Tensor]]
) -> Iterator[None]:
    """Pass the result of each of these modules, or the first of its results, through a function."""

    def hook(change: Callable[[Tensor], Tensor], module: nn.Module, args: Any, result: Any) -> Any:
        if isinstance(result, Tensor):
            return change(result)
        if type(result) is tuple and isinstance(result[0], Tensor):
            return (change(result[0]), *result[1:])
        return None

    with ExitStack() as hooks:
        for path, change in changes.items():
            module = model.get_submodule(path)
            hooks.enter_context(module.register_forward_hook(partial(hook, change)))
        yield
