"""How far a file's outputs are from its model's, and what each of them scores."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bayesnas.graph.compare import difference
from bayesnas.task import Batch, Task
from bayesnas.task.batch import tensors_in
from bayesnas.task.likelihoods import Gaussian
from bayesnas.task.outputs import main_output, positions


class Compared(NamedTuple):
    measure: str | None
    score: float | None
    model_score: float | None
    divergence: float
    samples: int


def gap(actual: Any, expected: Any, batch: Batch) -> float:
    """The largest relative difference in any output."""
    shapes = [[x.shape for x in tensors_in(outputs)] for outputs in (actual, expected)]
    if shapes[0] != shapes[1]:
        return float("inf")
    gaps = [difference(got, wanted) for got, wanted, _ in _pairs(actual, expected, batch)]
    return float(torch.tensor([0.0, *gaps]).max())


def divergence(task: Task, actual: Any, expected: Any, batch: Batch) -> float:
    """For logits, the KL divergence in nats; for other outputs, the squared error as a share of
    their variance. The worst output counts.
    """
    found, logits = [0.0], None
    if has_logits(task):
        values, logits = main_output(actual, batch), main_output(expected, batch)
        excess = task.imitation(values, logits, batch) - task.imitation(logits, logits, batch)
        found.append(float(excess))
    for got, wanted, source in _pairs(actual, expected, batch):
        if source is not logits and source.is_floating_point():
            spread = wanted.var(correction=0) if wanted.numel() > 1 else wanted.square().sum()
            found.append(float((got - wanted).square().mean() / spread.clamp(min=1e-30)))
    return float(torch.tensor(found).max().nan_to_num(torch.inf))


def has_logits(task: Task) -> bool:
    return task.likelihood is not None and not isinstance(task.likelihood, Gaussian)


def compare(file: nn.Module, model: nn.Module, batches: Iterable[Batch], task: Task) -> Compared:
    # A file does not compute the model's own loss, but the likelihood that equals it can.
    scoring = replace(task, own=None)
    scored = task.labelled and (task.likelihood is not None or task.criterion is not None)
    measure, sums, support, apart, samples = None, torch.zeros(2).double(), 0, 0.0, 0
    for batch in batches:
        outputs = [task.for_inference(batch).cloned().run(module) for module in (file, model)]
        apart += batch.samples * divergence(task, outputs[0], outputs[1], batch)
        samples += batch.samples
        if scored:
            both = [scoring.figures(values, batch) for values in outputs]
            measure, count = "loss" if both[0].accuracy is None else "accuracy", both[0].support
            scores = [-x.loss if x.accuracy is None else x.accuracy for x in both]
            sums, support = sums + torch.stack(scores) * count, support + int(count)
    score, model_score = (sums / support).tolist() if support else (None, None)
    return Compared(measure if support else None, score, model_score, apart / samples, samples)


def _pairs(actual: Any, expected: Any, batch: Batch) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Both versions of each output, without padding, and the expected one as it came."""
    for got, source in zip(tensors_in(actual), tensors_in(expected), strict=True):
        wanted = source
        if batch.attended is not None and positions(batch.attended, source) is not None:
            got, wanted = got[batch.attended], source[batch.attended]
        if wanted.numel():
            yield got.float(), wanted.float(), source
