"""Start an untrained model's outputs at the size of its targets.

Layers are initialised for targets of about 1. For much smaller ones, the quickest way to lower the
loss is to silence every candidate, and a search would then choose among silent ones.
"""

import torch
from torch import nn

from bayesnas.engine.step_guard import StepGuard
from bayesnas.graph.record import record
from bayesnas.modules import named_tensors
from bayesnas.surgery.fold import linear_in
from bayesnas.task import Batch, Task

HARMLESS_RATIO = 8.0


@torch.no_grad()
def match_outputs(
    model: nn.Module, task: Task, batch: Batch, variance: float | None, guard: StepGuard
) -> None:
    """Scale the last layers, if they train. Logits, which have no `variance`, only ever shrink."""
    call = task.for_inference(batch.repeated(1).cloned())
    with task.steady(model):
        size = float(
            task.predictions(task.run(model, batch.cloned()), batch).square().mean().sqrt()
        )
        recording = record(model, lambda: task.pick(call.run(model), call), call.inputs())
    ratio = (variance or 1.0) ** 0.5 / (size or 1.0)
    if ratio < 1 / HARMLESS_RATIO or (variance and ratio > HARMLESS_RATIO):
        tensors = named_tensors(model)
        scaled = [tensors[name] for name in linear_in(recording.outputs[0]) if name in tensors]
        for tensor in scaled if all(tensor.requires_grad for tensor in scaled) else ():
            guard.rescale(tensor, ratio)
