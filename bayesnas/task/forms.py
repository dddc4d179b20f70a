"""The ways in which a loader's batch can be the arguments of a model's `forward`."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bayesnas.errors import UserError
from bayesnas.task.batch import Batch

Form = Callable[[Any], Batch]
TARGET_NAMES = ("labels", "label", "targets", "target", "y")


class Parameters:
    """What a model's `forward` takes, apart from the targets of a loss of its own."""

    def __init__(self, model: nn.Module) -> None:
        if isinstance(model, torch.jit.ScriptModule):
            raise UserError(
                "A TorchScript module cannot be used: give the module that it was made from."
            )
        all_ = list(inspect.signature(model.forward).parameters.values())
        kinds = {parameter.kind for parameter in all_}
        named = [p for p in all_ if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self.any_position = inspect.Parameter.VAR_POSITIONAL in kinds
        self.any_keyword = inspect.Parameter.VAR_KEYWORD in kinds
        self.targets = next((p.name for p in named[1:] if p.name in TARGET_NAMES[:4]), None)
        self.names = [p.name for p in named if p.name != self.targets]
        self.required = sum(p.default is p.empty for p in named if p.name != self.targets)
        # A conditional generator must be given `labels`, and they are then an input like any other.
        self._most = max(len(self.names), sum(p.default is p.empty for p in named))

    def take(self, count: int) -> bool:
        return self.required <= count and (self.any_position or count <= self._most)


def forms_of(raw: Any, parameters: Parameters) -> list[Form]:
    """The likeliest first. Where the signature leaves a choice, a trial run makes it."""
    if isinstance(raw, Batch):
        return [lambda batch: batch]
    if isinstance(raw, Tensor):
        return [lambda batch: Batch((batch,))]
    if isinstance(raw, Mapping):
        return list(_dict_forms(raw, parameters))
    if not isinstance(raw, list | tuple) or not raw:
        raise UserError(
            f"A batch must be (inputs, targets), a dict or a tensor, not a {type(raw).__name__}."
        )
    forms: list[Form] = []
    if len(raw) > 2 and parameters.take(len(raw) - 1):
        forms.append(lambda batch: _batch(tuple(batch[:-1]), {}, batch[-1]))
    # Whatever follows the targets, such as an index or a file name, is not needed.
    forms += [partial(_pair, spread) for spread in _spreads(raw[0], parameters)]
    if len(raw) > 1 and parameters.required == len(raw):
        forms.append(lambda batch: Batch(tuple(batch)))
    return forms


def _spreads(inputs: Any, parameters: Parameters) -> list[bool]:
    if isinstance(inputs, Mapping):
        keywords = inputs.keys() <= set(parameters.names)
        return [True, False] if keywords else [False, True][: 1 + parameters.any_keyword]
    if isinstance(inputs, list | tuple) and parameters.take(len(inputs)):
        return [True, False]
    return [False]


def _pair(spread: bool, batch: Any) -> Batch:
    inputs, targets = batch[0], batch[1] if len(batch) > 1 else None
    if spread and isinstance(inputs, Mapping):
        return _batch((), dict(inputs), targets)
    return _batch(tuple(inputs) if spread else (inputs,), {}, targets)


def _dict_forms(raw: Mapping[str, Any], parameters: Parameters) -> Iterator[Form]:
    target = next((key for key in TARGET_NAMES if key in raw and key not in parameters.names), None)
    keys = [key for key in raw if key != target]
    tensors = [key for key in keys if isinstance(raw[key], Tensor)]
    named = [key for key in keys if key in parameters.names]

    def keywords(chosen: list[str], batch: Mapping[str, Any]) -> Batch:
        return _batch((), {key: batch[key] for key in chosen if key in batch}, batch.get(target))  # type: ignore[arg-type]

    if parameters.any_keyword:
        yield partial(keywords, [*named, *tensors])
    if named:
        yield partial(keywords, named)
    if len(tensors) == 1:
        yield lambda batch: _batch((batch[tensors[0]],), {}, batch.get(target))
    yield lambda batch: _batch(({key: batch[key] for key in keys},), {}, batch.get(target))


def _batch(args: tuple[Any, ...], kwargs: dict[str, Any], targets: Any) -> Batch:
    is_list = isinstance(targets, list | tuple) and len(targets) > 0
    return Batch(args, kwargs, targets, listed=is_list and isinstance(targets[0], Mapping))
