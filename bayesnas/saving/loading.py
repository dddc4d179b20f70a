"""Rebuild a saved model from a dense instance of its class."""

import os
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from bayesnas.errors import UserError, first_line
from bayesnas.models.choice import Choice
from bayesnas.modules import check_module, copy_model
from bayesnas.saving.manifest import PLAN_FILE, Manifest, as_folder
from bayesnas.saving.tensors import WEIGHTS_FILE, read_tensors, state_of, ties_in
from bayesnas.surgery.plan import Plan


@torch.inference_mode(False)
def load(folder: str | os.PathLike[str], dense: nn.Module) -> nn.Module:
    """A copy of `dense`, cut as the model in `folder` was and with its weights. No code is read.

    `dense` is built as the original was, with any weights, and is left as it is. The copy is on its
    devices, and has the saved dtypes, frozen parameters and training modes.
    """
    folder = as_folder(folder)
    check_module(dense)
    state_of(dense)  # refuses an instance that cannot take weights
    manifest = Manifest.read(folder / PLAN_FILE)
    saved = read_tensors(folder / WEIGHTS_FILE, manifest.checksum())
    model = copy_model(dense, share_weights=True)
    try:
        _reshape(model, manifest, saved)
        _fill(model, manifest, saved)
    except Exception as error:  # the user's own hooks ran, and PyTorch's checks
        raise UserError(
            f"The {manifest.model} in {folder} does not fit this {type(dense).__name__}: "
            f"{first_line(error).removesuffix('.')}. Build the dense model as the original was."
        ) from error
    for name, parameter in model.named_parameters():
        differentiable = parameter.is_floating_point() or parameter.is_complex()
        parameter.requires_grad_(differentiable and name not in manifest.frozen)
    training = set(manifest.training)
    for path, module in model.named_modules():
        module.training = path in training
    return model


def _reshape(model: nn.Module, manifest: Manifest, saved: Mapping[str, Tensor]) -> None:
    dropped = [name for path in manifest.choices for name in _choose(model, path, manifest, saved)]
    if (done := Plan.within(model)) == manifest.plan:
        return
    if done != Plan():
        raise UserError("it has been compressed already, in another way")
    plan = manifest.plan.without(dropped)
    # A constant takes memory before its weights are compared.
    for path, arguments in plan.constants.items():
        if (value := saved.get(f"{path}.value")) is None or list(value.shape) != arguments["shape"]:
            raise UserError(f"the weights lack the constant that the plan has for {path}")
    if difference := next(plan.differences(model), None):
        raise UserError(difference)
    plan.apply(model)
    manifest.plan.mark(model)


def _choose(
    model: nn.Module, path: str, manifest: Manifest, saved: Mapping[str, Tensor]
) -> list[str]:
    """Leave a `Choice` the saved candidates. Returns the names of all its others."""
    choice, kept = model.get_submodule(path), manifest.choices[path]
    if not isinstance(choice, Choice):
        raise UserError(f"{path} is not a Choice")
    if missing := [key for key in kept if key not in choice.candidates]:
        raise UserError(f"{path} has no candidate {missing[0]}")
    choice.candidates = nn.ModuleDict({key: choice.candidates[key] for key in kept})
    prefix, choice.scale = f"{path}.".removeprefix("."), None
    if f"{prefix}scale" in saved:
        device = next(model.parameters(), torch.empty(0)).device
        choice.scale = torch.ones(1, len(kept), device=device)
    return [f"{prefix}candidates.{key}" for key in choice.labels if key not in kept]


def _fill(model: nn.Module, manifest: Manifest, saved: Mapping[str, Tensor]) -> None:
    saved = {**saved, **{name: saved[x] for name, x in manifest.tied.items() if x in saved}}
    state, buffers = state_of(model), dict(model.named_buffers(remove_duplicate=False))
    if difference := next(_differences(state, saved, manifest), None):
        raise UserError(difference)
    # The copy shares its memory with the caller's model until here.
    for parameter in model.parameters():
        parameter.data, parameter.grad = parameter.data.clone(), None
    for name, tensor in (buffers | state).items():
        # Any other is a cache, which has grown.
        if name in saved and tensor.shape == saved[name].shape:
            tensor.data = tensor.data.to(saved[name].dtype)
            if name not in state:
                tensor.data = saved[name].to(tensor.device, copy=True)
    model.load_state_dict({name: saved[name] for name in state})
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()


def _differences(
    state: Mapping[str, Tensor], saved: Mapping[str, Tensor], manifest: Manifest
) -> Iterator[str]:
    ties, tied = ties_in(state), manifest.tied
    for name, tensor in state.items():
        if name not in saved:
            yield f"its {name} is not among the saved weights"
        elif tensor.shape != saved[name].shape:
            yield f"{name} is {list(tensor.shape)}, but was saved as {list(saved[name].shape)}"
        elif name in ties and ties[name] != tied.get(name):
            yield f"{name} is tied to {ties[name]}, but was not when saved"
        elif name in tied and name not in ties:
            yield f"{name} was tied to {tied[name]} when saved, but is not here"
    for name in sorted(saved.keys() - state.keys() - set(manifest.transient)):
        yield f"it has no {name}"
