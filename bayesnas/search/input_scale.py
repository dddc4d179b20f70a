"""Start an untrained model's first layers as they would start on inputs of about 1.

On much smaller inputs their biases drown the signal, and on much larger ones they saturate.
"""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

from bayesnas.engine.step_guard import StepGuard
from bayesnas.search.output_scale import HARMLESS_RATIO
from bayesnas.task import Batch, Task


def match_inputs(model: nn.Module, task: Task, batch: Batch, guard: StepGuard) -> None:
    """Scale the untrained weights that read what nothing trainable has touched."""
    sizes: dict[Tensor, float] = {}

    def note(layer: Any, args: tuple[Any, ...]) -> None:
        weight: Any = layer.weight_ih_l0 if isinstance(layer, nn.RNNBase) else layer.weight
        raw = args and isinstance(args[0], Tensor) and not args[0].requires_grad
        if raw and weight.requires_grad and weight.is_leaf and _is_new(layer, weight):
            sizes[weight] = float(args[0].float().square().mean().sqrt())

    with ExitStack() as hooks, task.steady(model), torch.enable_grad():
        for layer in model.modules():
            if isinstance(layer, nn.Linear | _ConvNd | nn.RNNBase):
                hooks.enter_context(layer.register_forward_pre_hook(note))
        task.run(model, batch.cloned())
    for weight, size in sizes.items():
        if size > HARMLESS_RATIO or 0 < size < 1 / HARMLESS_RATIO:
            guard.rescale(weight, 1 / size)


def _is_new(layer: nn.Module, weight: Tensor) -> bool:
    """PyTorch draws them evenly up to a bound. Trained ones may already suit such inputs."""
    bound = (layer.hidden_size if isinstance(layer, nn.RNNBase) else weight[0].numel()) ** -0.5
    return 0.7 * bound < float(weight.detach().abs().max()) <= 1.0001 * bound
