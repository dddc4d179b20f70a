"""What the estimators share: their settings, and the mean over a stream of batches."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from bayesnas.devices import forked_randomness
from bayesnas.errors import UserError
from bayesnas.kernels.substitutes import sound_gradients
from bayesnas.task import Batch, Loss, Task, task_for
from bayesnas.task.batch import tensors_in
from bayesnas.task.likelihoods import Gaussian

METHODS = ("diagonal", "factored", "exact")

Totals = dict[str, Tensor]


@dataclass(frozen=True)
class Estimator:
    """Decides what is sent backwards from the predictions of a task with a likelihood."""

    method: str
    task: Task
    generator: torch.Generator | None

    def backward_passes(
        self, outputs: Tensor, batch: Batch, leaves: Sequence[Tensor]
    ) -> Iterator[Sequence[Tensor | None]]:
        """What reaches `leaves` in each pass. The last pass frees the activations as it goes."""
        counted = self.task.counted(outputs, batch)
        seeds = self._seeds(outputs.detach())
        seed = next(seeds, None)
        while seed is not None and outputs.requires_grad:
            following = next(seeds, None)
            seed = seed if counted is None else seed * counted
            yield torch.autograd.grad(
                outputs, leaves, seed, retain_graph=following is not None, allow_unused=True
            )
            seed = following

    def through_loss(
        self, outputs: Any, batch: Batch, leaves: Sequence[Tensor]
    ) -> Iterable[Sequence[Tensor | None]]:
        """The same from a model's outputs. Without a likelihood, the loss's gradient serves."""
        task = self.task
        if task.likelihood is not None:
            return self.backward_passes(task.predictions(outputs, batch), batch, leaves)
        loss = batch.samples * task.figures(outputs, batch).loss
        return [torch.autograd.grad(loss, leaves, allow_unused=True)] if loss.requires_grad else []

    def _seeds(self, outputs: Tensor) -> Iterator[Tensor]:
        likelihood = self.task.likelihood
        assert likelihood is not None
        if self.method == "diagonal":
            yield likelihood.diagonal(outputs)
        elif self.method == "factored":
            yield likelihood.random_factor(outputs, self.generator)
        else:
            yield from likelihood.factors(outputs)


class Measurement:
    """The batches on the parameters' device, and the totals that become means over their samples.

    `loss` may be a `Task` that is already worked out.
    """

    def __init__(
        self,
        model: nn.Module,
        batches: Iterable[Any],
        loss: Loss | Task,
        sigma: float,
        parameters: Mapping[str, Tensor],
    ) -> None:
        noise, self._samples = Gaussian(sigma), 0
        first, self._stream = with_samples(batches)
        self.task = loss if isinstance(loss, Task) else task_for(model, first, loss, measuring=True)
        if loss == "mse":
            self.task = replace(self.task, likelihood=noise)
        self._device = next(iter(parameters.values())).device
        self.totals = {
            name: torch.zeros_like(value, dtype=torch.promote_types(value.dtype, torch.float32))
            for name, value in parameters.items()
        }

    def batches(self) -> Iterator[Batch]:
        """Copies, which shield the caller's data. Samples that count nowhere are left out."""
        for raw in self._stream:
            batch = self.task.without_ignored(self.task.load(raw))
            if batch.samples:
                self._samples += batch.samples
                yield batch.map(lambda tensor: tensor.detach().to(self._device, copy=True))

    def means(self) -> Totals:
        return {name: total.div_(max(self._samples, 1)) for name, total in self.totals.items()}


def with_samples(batches: Iterable[Any], name: str = "batches") -> tuple[Any, Iterator[Any]]:
    """The first batch that is not empty, and all such batches, from one reading."""
    iterable = isinstance(batches, Iterable) or hasattr(batches, "__getitem__")
    if not iterable or isinstance(batches, Tensor | Mapping):
        raise UserError(f"The {name} must be a list or a loader, not a {type(batches).__name__}.")
    stream = filter(_has_samples, batches)
    if (first := next(stream, None)) is None:
        raise UserError(f"The {name} hold no samples: an iterator can be read only once.")
    return first, chain([first], stream)


def _has_samples(raw: Any) -> bool:
    tensors = raw.inputs() if isinstance(raw, Batch) else tensors_in(raw)
    return not tensors or tensors[0].shape[:1] != (0,)


@contextmanager
def measuring(method: str, like: Tensor, generator: torch.Generator | None) -> Iterator[None]:
    if method not in METHODS:
        raise UserError(f"Unknown curvature method {method!r}: choose one of {', '.join(METHODS)}.")
    # A DataLoader draws from the global generator even when it does not shuffle.
    own = generator is not None and generator is not torch.default_generator
    with (
        forked_randomness(like.device, own),
        torch.inference_mode(False),
        torch.enable_grad(),
        sound_gradients(like),
    ):
        yield


@contextmanager
def differentiating(model: nn.Module, chosen: Iterable[Tensor]) -> Iterator[None]:
    """Only the `chosen` parameters require gradients."""
    before, wanted = {p: p.requires_grad for p in model.parameters()}, set(chosen)
    try:
        for parameter in before:
            parameter.requires_grad_(parameter in wanted)
        yield
    finally:
        for parameter, required in before.items():
            parameter.requires_grad_(required)
