"""A network with a variance for each weight."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, func, nn

from bayesnas.bayes.posterior import best_scale, draws
from bayesnas.curvature.stream import Batches, check_outputs
from bayesnas.uncertainty.held_out import pairs, predict_held_out
from bayesnas.uncertainty.predictions import Prediction, Values, combine


@dataclass(frozen=True, repr=False, eq=False)
class Posterior:
    """Weights are drawn about those of `model`, in eval mode, with `scale * variances`.

    Every call makes the same `draws` from `seed`, so a prediction does not depend on its batch.
    """

    model: nn.Module
    variances: dict[str, Tensor]
    loss: str = "cross_entropy"
    scale: float = 1.0
    noise_variance: Tensor | None = None  # under `mse`, for each output
    draws: int = 32
    seed: int = 0

    def predict(self, inputs: Tensor) -> Prediction:
        """`Values` under `mse`, else `Classes`."""
        noise = 0.0 if self.noise_variance is None else self.noise_variance
        return combine(self.outputs(inputs), self.loss, noise)

    def scores(self, batches: Batches) -> dict[str, float]:
        """See `Classes.scores` and `Values.scores`."""
        found, targets = predict_held_out(self.outputs, batches, self.loss, self.noise_variance)
        return found.scores(targets)

    @torch.no_grad()
    def outputs(self, inputs: Tensor) -> Tensor:
        """The outputs of each draw, on axis 0. At a scale of zero there is only one."""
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
        for _ in range(count):
            weights = {name: next(stream) for name, stream in streams.items()}
            # The copy shields the caller's data from a first layer that works in place.
            drawn = func.functional_call(self.model, weights, (inputs.to(device, copy=True),))
            outputs.append(check_outputs(drawn, len(inputs)))
        return torch.stack(outputs)

    def tuned(self, validation: Batches, scale: float | None = None) -> "Posterior":
        """With the scale and the noise that make `validation` likeliest. A `scale` is kept."""
        batches, noises = pairs(validation), {}

        def merit(scale: float) -> float:
            sampler = replace(self, scale=scale).outputs
            found, targets = predict_held_out(sampler, batches, self.loss)
            noises[scale] = found.noise_variance[0] if isinstance(found, Values) else None
            return found.scores(targets)["log_likelihood"]

        if scale is None:
            scale = best_scale(merit)
        else:
            merit(scale)
        return replace(self, scale=scale, noise_variance=noises[scale])
