"""Weights under `weight_norm` or `spectral_norm`.

Any cut would change their norm, and so the rest of the layer. They become the plain weights that
they stand for, as they usually do before a model is deployed.
"""

from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

_PARAMETRISATIONS = parametrizations._WeightNorm, parametrizations._SpectralNorm


def normalised_layers(model: nn.Module) -> list[str]:
    return [path for path, layer in model.named_modules() if _hook(layer) or _parametrised(layer)]


@torch.no_grad()
def make_plain(layer: Any) -> None:
    trains = any(p.requires_grad for name, p in layer.named_parameters() if "weight" in name)
    if isinstance(_hook(layer), WeightNorm):
        nn.utils.remove_weight_norm(layer)
    elif _hook(layer):
        nn.utils.remove_spectral_norm(layer)
    else:
        # `remove_parametrizations` would also change the class that a copy shares with its source.
        weight, layer.__class__ = layer.eval().weight, type(layer).__bases__[0]
        del layer.parametrizations
        layer.weight = nn.Parameter(weight)
    layer.weight.requires_grad_(trains)
    layer._load_state_dict_pre_hooks.clear()  # they expect the old names
    layer._state_dict_hooks.clear()


def _hook(layer: nn.Module) -> object:
    hooks = (
        h for h in layer._forward_pre_hooks.values() if isinstance(h, WeightNorm | SpectralNorm)
    )
    return next((hook for hook in hooks if hook.name == "weight"), None)


def _parametrised(layer: Any) -> bool:
    if not parametrize.is_parametrized(layer, "weight") or len(layer.parametrizations) > 1:
        return False
    return all(isinstance(step, _PARAMETRISATIONS) for step in layer.parametrizations.weight)
