"""What the estimators share: their settings, and the mean over a stream of batches."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from bayesnas.curvature.loss import OutputHessian
from bayesnas.errors import UserError

METHODS = ("diagonal", "factored", "exact")

Batches = Iterable[Sequence[Any]]
Totals = dict[str, Tensor]


@dataclass(frozen=True)
class Estimator:
    """Decides what is sent backwards from the outputs."""

    method: str
    hessian: OutputHessian
    generator: torch.Generator | None

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise UserError(
                f"Unknown curvature method {self.method!r}: choose one of {', '.join(METHODS)}."
            )

    def backward_passes(
        self, outputs: Tensor, leaves: Sequence[Tensor]
    ) -> Iterator[Sequence[Tensor | None]]:
        """What reaches `leaves` in each pass. The last pass frees the activations as it goes."""
        seeds = self._seeds(outputs)
        seed = next(seeds, None)
        while seed is not None and outputs.requires_grad:
            following = next(seeds, None)
            yield torch.autograd.grad(
                outputs, leaves, seed, retain_graph=following is not None, allow_unused=True
            )
            seed = following

    def _seeds(self, outputs: Tensor) -> Iterator[Tensor]:
        if self.method == "diagonal":
            yield self.hessian.diagonal(outputs)
        elif self.method == "factored":
            yield self.hessian.random_factor(outputs, self.generator)
        else:
            yield from self.hessian.factors(outputs)


def check_outputs(outputs: object, samples: int) -> Tensor:
    if not isinstance(outputs, Tensor) or outputs.shape[:1] != (samples,):
        found = f"shape {tuple(outputs.shape)}" if isinstance(outputs, Tensor) else "no one tensor"
        raise UserError(
            f"In eval mode the model must return one tensor with a row for each of the {samples} "
            f"samples, but it returned {found}: wrap it in a module that returns the logits."
        )
    return outputs


def mixes_samples(culprit: str) -> UserError:
    return UserError(
        f"The {culprit} mixes the samples of a batch in eval mode, so a sample has no curvature "
        f"of its own. Batch norm needs track_running_stats=True."
    )


def mean_per_sample(
    add_batch: Callable[[Tensor, Totals], None],
    batches: Batches,
    parameters: Mapping[str, Tensor],
    generator: torch.Generator | None,
) -> Totals:
    """Let `add_batch` add each batch's curvature to the totals, then divide by the sample count."""
    device = next(iter(parameters.values())).device
    # A DataLoader draws from the global generator even when it does not shuffle.
    keep_global_rng = torch.random.fork_rng(
        [device] if device.type == "cuda" else [],
        enabled=generator is not None and generator is not torch.default_generator,
    )
    samples = 0
    with keep_global_rng, torch.inference_mode(False), torch.enable_grad():
        totals = {
            name: torch.zeros_like(value, dtype=torch.promote_types(value.dtype, torch.float32))
            for name, value in parameters.items()
        }
        for batch in batches:
            inputs = inputs_of(batch)
            if len(inputs):
                # The copy shields the caller's data from a first layer that works in place.
                add_batch(inputs.detach().to(device, copy=True), totals)
                samples += len(inputs)
    if not samples:
        raise UserError("The batches hold no samples: an iterator can be read only once.")
    return {name: total.div_(samples) for name, total in totals.items()}


def inputs_of(batch: object) -> Tensor:
    match batch:
        case [Tensor() as inputs, *_] if inputs.ndim:
            return inputs
    raise UserError(
        f"Each batch must be a pair (inputs, targets) with a tensor of inputs, "
        f"but one is a {type(batch).__name__} that does not begin with one."
    )
