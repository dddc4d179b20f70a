"""A network with a Gaussian over its weights."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, func, nn

from bayesnas.bayes.posterior import best_scale, draws, widest_scale
from bayesnas.devices import forked_randomness
from bayesnas.task import Batch, Task
from bayesnas.task.likelihoods import Categorical
from bayesnas.task.outputs import main_output
from bayesnas.uncertainty.correlation import Correlation
from bayesnas.uncertainty.held_out import HeldOut, Sampler, in_memory, predict_held_out
from bayesnas.uncertainty.linearised import mirrored, value_and_slope
from bayesnas.uncertainty.predictions import Prediction, combine

Pick = Callable[[Any, Batch], Tensor]
MOST_KEPT = 2**26  # values of drawn weights, or of held-out slopes; more are made again


@dataclass(frozen=True, repr=False, eq=False)
class Posterior:
    """Weights are drawn about those of `model`, in eval mode, with `scale * variances`.

    If `linearised`, the outputs are taken to first order in the change of the weights, and the
    weights of each layer in `correlations` are drawn together.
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
    linearised: bool = False
    correlations: tuple[Correlation, ...] = ()
    tolerance: float = 0.0  # nats that tuning gives up for a larger scale
    squashes: bool = False  # whether the model ends in a softmax or a sigmoid

    def predict(self, /, *args: Any, **kwargs: Any) -> Prediction:
        """Takes what the model takes. `Values` for a Gaussian likelihood, else `Classes`."""
        outputs, noise = self.sample(self._call(args, kwargs)), self.noise_variance
        if noise is not None and outputs.dim() > 3:
            later_axes = (-1 - self.channel_axis) % (outputs.dim() - 1)
            noise = noise.view(-1, *[1] * later_axes)
        return combine(outputs, self.task.likelihood, 0.0 if noise is None else noise)

    def outputs(self, /, *args: Any, **kwargs: Any) -> Tensor:
        """The main output of each draw, on axis 0. At a scale of zero there is only one."""
        call, likelihood = self._call(args, kwargs), self.task.likelihood
        if not (self.squashes and self.linearised and self.scale):
            return self._drawn(call, main_output)
        logits = self.sample(call)  # linearised probabilities could be negative
        if isinstance(likelihood, Categorical):
            return logits.softmax(likelihood.axis % (logits.dim() - 1) + 1)
        return logits.sigmoid()

    def scores(self, batches: Iterable[Any]) -> dict[str, float]:
        """See `Classes.scores` and `Values.scores`."""
        return self.held_out(batches).scores()

    def held_out(self, batches: Iterable[Any]) -> HeldOut:
        noise, axis = self.noise_variance, self.channel_axis
        return predict_held_out(self.sample, batches, self.task, noise, axis)

    def sample(self, batch: Batch) -> Tensor:
        """Like `outputs`, but as the likelihood takes them: logits in place of probabilities."""
        return self._drawn(self._for_inference(batch), self.task.predictions)

    def tuned(self, validation: Iterable[Any], scale: float | None = None) -> "Posterior":
        """With the scale and the noise that suit `validation`. A `scale` is kept."""
        batches, noises = in_memory(validation, self.task), {}
        slopes = self._kept_slopes(batches) if self.linearised and scale is None else None

        def sampler(scale: float) -> Sampler:
            if not (slopes and scale):
                return replace(self, scale=scale).sample
            in_order = iter(slopes)
            return lambda batch: mirrored(*next(in_order), scale, self.draws)

        def merit(scale: float) -> float:
            found = predict_held_out(sampler(scale), batches, self.task, None, self.channel_axis)
            noises[scale] = found.noise
            return found.scores()["log_likelihood"] * len(found.targets)

        if scale is None:
            scale = widest_scale(merit, self.tolerance) if self.tolerance else best_scale(merit)
        else:
            merit(scale)
        return replace(self, scale=scale, noise_variance=noises[scale])

    def _for_inference(self, batch: Batch) -> Batch:
        return batch if batch.targets is None else self.task.for_inference(batch)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Batch:
        """`inputs=` names the only argument, whatever the model calls it."""
        alone = not args and list(kwargs) == ["inputs"]
        if alone and "inputs" not in inspect.signature(self.model.forward).parameters:
            return Batch((kwargs["inputs"],))
        return Batch(args, kwargs)

    def _drawn(self, batch: Batch, pick: Pick) -> Tensor:
        if self.linearised and self.scale:
            return mirrored(*self._slopes(batch, pick), self.scale, self.draws)
        generator = torch.Generator(self._device).manual_seed(self.seed)
        count, outputs = self.draws if self.scale else 1, []
        with self._running():
            streams = {
                name: draws(
                    mean, self.scale * self.variances[name].to(mean.device), count, generator
                )
                for name, mean in self._means.items()
            }
            for _ in range(count):
                weights = {name: next(stream) for name, stream in streams.items()}
                outputs.append(self._run(batch, pick, weights))
        return torch.stack(outputs)

    def _slopes(self, batch: Batch, pick: Pick) -> tuple[Tensor, Tensor]:
        """The model's own outputs, and on axis 0 their change for each direction at scale 1."""
        network, means, slopes = partial(self._run, batch, pick), self._means, []
        with self._running():
            for unit in self._kept_directions or self._directions():
                steps = {
                    name: x * self.variances[name].to(x.device).sqrt() for name, x in unit.items()
                }
                value, slope = value_and_slope(network, means, steps)
                slopes.append(slope)
        return value, torch.stack(slopes)

    def _kept_slopes(self, batches: list[Batch]) -> list[tuple[Tensor, Tensor]] | None:
        """They serve every scale. None if they are too many to keep."""
        kept = []
        for batch in batches:
            kept.append(self._slopes(self._for_inference(batch), self.task.predictions))
            if kept[-1][1].numel() * len(batches) > MOST_KEPT:
                return None
        return kept

    def _directions(self) -> Iterator[dict[str, Tensor]]:
        """One for each pair of draws, with a variance of 1 in every weight."""
        generator = torch.Generator(self._device).manual_seed(self.seed)
        for _ in range(0, self.draws, 2):
            unit = {k: x for layer in self.correlations for k, x in layer.draw(generator).items()}
            yield unit | {
                name: torch.randn(mean.shape, generator=generator, device=mean.device)
                for name, mean in self._means.items()
                if name not in unit
            }

    @cached_property
    def _kept_directions(self) -> list[dict[str, Tensor]] | None:
        """Drawing a wide layer's weights costs more than running it on a small batch."""
        values = self.draws // 2 * sum(mean.numel() for mean in self._means.values())
        return list(self._directions()) if values <= MOST_KEPT else None

    @property
    def _means(self) -> dict[str, Tensor]:
        """In the model's order, which an export keeps."""
        tensors = dict(self.model.named_buffers()) | dict(self.model.named_parameters())
        return {name: tensor for name, tensor in tensors.items() if name in self.variances}

    @cached_property
    def _places(self) -> dict[str, str]:
        """The name of the weight at each place. PyTorch's own tying would leave a drawn weight
        behind in a module that is registered twice."""
        names = {id(tensor): name for name, tensor in self._means.items()}
        return {
            place: names[id(tensor)]
            for path, module in self.model.named_modules()
            for named in (module.named_parameters, module.named_buffers)
            for place, tensor in named(path, recurse=False, remove_duplicate=False)
            if id(tensor) in names
        }

    @property
    def _device(self) -> torch.device:
        return next(iter(self._means.values())).device

    @contextmanager
    def _running(self) -> Iterator[None]:
        """A model may draw random numbers even in eval mode. Inference mode would drop slopes."""
        with forked_randomness(self._device), torch.inference_mode(False), torch.no_grad():
            yield

    def _run(self, batch: Batch, pick: Pick, weights: dict[str, Tensor]) -> Tensor:
        # The copy shields the caller's data from a first layer that works in place.
        device = next(iter(weights.values())).device
        call = batch.map(lambda tensor: tensor.to(device, copy=True))
        placed = {place: weights[name] for place, name in self._places.items()}
        outputs = func.functional_call(
            self.model, placed, call.args, call.kwargs, tie_weights=False
        )
        return pick(outputs, call)
