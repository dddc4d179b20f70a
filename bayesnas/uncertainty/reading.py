"""How to read a model's outputs: whether they are probabilities, and where their channels lie."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from bayesnas.graph.nodes import op_name, sources_of
from bayesnas.graph.record import record
from bayesnas.graph.recurrent_steps import KINDS
from bayesnas.operators.samples import shape_of
from bayesnas.operators.table import OPERATORS
from bayesnas.task import Batch, Task
from bayesnas.task.likelihoods import Bernoulli, Categorical
from bayesnas.task.outputs import main_output
from bayesnas.uncertainty.posterior import Posterior

LEAST_PROBABILITY = 1e-12  # the squared slope of its logarithm still fits in float32
WILD_VARIANCE, WILD_DRAWS = 25.0, 8


def in_logits(point: Posterior, batch: Batch) -> Posterior:
    """With a final softmax or sigmoid undone.

    Logits can look like probabilities by chance, but not for weights far from the trained ones.
    """
    task, likelihood = point.task, point.task.likelihood

    def are_probabilities(posterior: Posterior) -> bool:
        values = posterior.sample(batch)
        outside = bool(((values < 0) | (values > 1)).any())
        if outside or not isinstance(likelihood, Categorical):
            return not outside
        return not any(((drawn.sum(likelihood.axis) - 1).abs() > 0.02).any() for drawn in values)

    if not isinstance(likelihood, Categorical | Bernoulli) or not are_probabilities(point):
        return point
    wild = {name: value + WILD_VARIANCE for name, value in point.variances.items()}
    if not are_probabilities(replace(point, variances=wild, scale=1.0, draws=WILD_DRAWS)):
        return point
    pick = _logarithms if isinstance(likelihood, Categorical) else _log_odds
    return replace(point, task=replace(task, pick=pick), squashes=True)


def _logarithms(outputs: Any, batch: Batch) -> Tensor:
    return _log(main_output(outputs, batch))


def _log_odds(outputs: Any, batch: Batch) -> Tensor:
    chances = main_output(outputs, batch)
    return _log(chances) - _log(1 - chances)


def _log(chances: Tensor) -> Tensor:
    wide = torch.promote_types(chances.dtype, torch.float32)
    return chances.to(wide).clamp(min=LEAST_PROBABILITY).log()


def channel_axis(model: nn.Module, task: Task, batch: Batch) -> int:
    """The axis along which the last layer's units lie: 1 for images, the last for sequences."""
    call = task.for_inference(batch.cloned())
    recording = record(model, lambda: task.pick(call.run(model), call), call.inputs())
    needed, shape = sources_of(recording.outputs), shape_of(recording.outputs[0])
    products = {*KINDS, *(name for name, entry in OPERATORS.items() if entry.multiplies)}
    layers = [x for x in recording.graph.nodes if x in needed and op_name(x) in products]
    if len(shape) < 3 or not layers:
        return 1
    made = shape_of(layers[-1])
    axis = 1 if op_name(layers[-1]).startswith("conv") or len(made) == 2 else -1
    # The model may have moved them since.
    return next((other for other in (axis, 1, -1) if made and shape[other] == made[axis]), axis)
