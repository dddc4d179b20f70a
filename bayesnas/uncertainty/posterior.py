"""A network with a variance for each weight."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, func, nn

from bayesnas.bayes.posterior import best_scale, draws
from bayesnas.task import Batch, Task
from bayesnas.task.outputs import main_output
from bayesnas.uncertainty.held_out import HeldOut, in_memory, predict_held_out
from bayesnas.uncertainty.predictions import Prediction, combine


@dataclass(frozen=True, repr=False, eq=False)
class Posterior:
    """Weights are drawn about those of `model`, in eval mode, with `scale * variances`.

    Every call makes the same `draws` from `seed`, so a prediction does not depend on its batch.
    """

    model: nn.Module
    variances: dict[str, Tensor]
    task: Task = field(default_factory=Task)
    scale: float = 1.0
    noise_variance: Tensor | None = None  # of a Gaussian likelihood, for each channel
    draws: int = 32
    seed: int = 0
    channel_axis: int = 1

    def predict(self, /, *args: Any, **kwargs: Any) -> Prediction:
        """Takes what the model takes. `Values` for a Gaussian likelihood, else `Classes`."""
        outputs, noise = self.sample(self._call(args, kwargs)), self.noise_variance
        if noise is not None and outputs.dim() > 3:
            later_axes = (-1 - self.channel_axis) % (outputs.dim() - 1)
            noise = noise.view(-1, *[1] * later_axes)
        return combine(outputs, self.task.likelihood, 0.0 if noise is None else noise)

    def outputs(self, /, *args: Any, **kwargs: Any) -> Tensor:
        """The main output of each draw, on axis 0. At a scale of zero there is only one."""
        return self._drawn(self._call(args, kwargs), main_output)

    def scores(self, batches: Iterable[Any]) -> dict[str, float]:
        """See `Classes.scores` and `Values.scores`."""
        return self.held_out(batches).scores()

    def held_out(self, batches: Iterable[Any]) -> HeldOut:
        noise, axis = self.noise_variance, self.channel_axis
        return predict_held_out(self.sample, batches, self.task, noise, axis)

    def sample(self, batch: Batch) -> Tensor:
        """Like `outputs`, but as the likelihood takes them: logits in place of probabilities."""
        call = batch if batch.targets is None else self.task.for_inference(batch)
        return self._drawn(call, self.task.predictions)

    def tuned(self, validation: Iterable[Any], scale: float | None = None) -> "Posterior":
        """With the scale and the noise that make `validation` likeliest. A `scale` is kept."""
        batches, noises = in_memory(validation, self.task), {}

        def merit(scale: float) -> float:
            found = replace(self, scale=scale, noise_variance=None).held_out(batches)
            noises[scale] = found.noise
            return found.scores()["log_likelihood"]

        if scale is None:
            scale = best_scale(merit)
        else:
            merit(scale)
        return replace(self, scale=scale, noise_variance=noises[scale])

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Batch:
        """`inputs=` names the only argument, whatever the model calls it."""
        alone = not args and list(kwargs) == ["inputs"]
        if alone and "inputs" not in inspect.signature(self.model.forward).parameters:
            return Batch((kwargs["inputs"],))
        return Batch(args, kwargs)

    @torch.no_grad()
    def _drawn(self, batch: Batch, pick: Callable[[Any, Batch], Tensor]) -> Tensor:
        tensors = dict(self.model.named_buffers()) | dict(self.model.named_parameters())
        device = tensors[next(iter(self.variances))].device
        generator = torch.Generator(device).manual_seed(self.seed)
        count = self.draws if self.scale else 1
        streams = {
            name: draws(mean, self.scale * self.variances[name].to(device), count, generator)
            for name, mean in tensors.items()  # in the model's order, which an export keeps
            if name in self.variances
        }
        outputs = []
        # A model may draw random numbers even in eval mode.
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            for _ in range(count):
                weights = {name: next(stream) for name, stream in streams.items()}
                # The copy shields the caller's data from a first layer that works in place.
                call = batch.map(lambda tensor: tensor.to(device, copy=True))
                drawn = func.functional_call(self.model, weights, call.args, call.kwargs)
                outputs.append(pick(drawn, call))
        return torch.stack(outputs)
