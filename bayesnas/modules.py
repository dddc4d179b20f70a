"""Copy a user's module, switch its modes, and find its tensors."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from bayesnas.errors import UserError, first_line


def check_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise UserError(f"The model must be a torch.nn.Module, not a {type(model).__name__}.")


def copy_model(model: nn.Module, *, share_weights: bool = False) -> nn.Module:
    """`deepcopy` refuses computed tensors, such as stored activations and `weight_norm`'s."""
    memo = {
        id(tensor): tensor.detach().clone()
        for module in model.modules()
        for tensor in _held(vars(module).values())
        if not tensor.is_leaf
    }
    if share_weights:  # new parameters on the same memory
        memo |= {id(p): nn.Parameter(p.detach(), p.requires_grad) for p in model.parameters()}
    try:
        return copy.deepcopy(model, memo)
    except (RuntimeError, TypeError) as error:
        raise UserError(f"{type(model).__name__} cannot be copied: {first_line(error)}") from error


def _held(values: Iterable[object], depth: int = 2) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif depth and isinstance(value, dict | list | tuple):
            yield from _held(value.values() if isinstance(value, dict) else value, depth - 1)


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Parameters, then buffers, then plain attributes. A tied tensor has its first name."""
    attributes = (
        (f"{path}.{name}".removeprefix("."), value)
        for path, module in model.named_modules()
        for name, value in vars(module).items()
        if isinstance(value, Tensor)
    )
    found: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in (*model.named_parameters(), *model.named_buffers(), *attributes):
        found.setdefault(id(tensor), (name, tensor))
    return dict(found.values())


@contextmanager
def keeping_modes(model: nn.Module) -> Iterator[None]:
    """Give every submodule its own mode back afterwards."""
    modes = {module: module.training for module in model.modules()}
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    with keeping_modes(model):
        model.eval()
        yield


@contextmanager
def evaluating_layers(model: nn.Module) -> Iterator[None]:
    """Norms and dropout as in eval mode, for a model that gives its loss only in training."""
    with keeping_modes(model):
        model.train()
        for module in model.modules():
            if next(module.children(), None) is None or isinstance(module, _NormBase):
                module.eval()
        yield


def start_training(model: nn.Module, hold_norms: bool = False) -> None:
    """`model.train()`, except that norms with frozen parameters keep their statistics too."""
    model.train()
    for norm in running_norms(model):
        frozen = norm.weight is not None and not any(p.requires_grad for p in norm.parameters())
        if frozen or hold_norms:
            norm.eval()


def running_norms(model: nn.Module) -> list[_NormBase]:
    """Those that are updating their statistics."""
    norms = (module for module in model.modules() if isinstance(module, _NormBase))
    return [norm for norm in norms if norm.training and norm.track_running_stats]
