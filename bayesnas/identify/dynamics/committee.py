"""The identified model: the best network of each fold, with a Laplace posterior about each."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bayesnas.bayes import posterior
from bayesnas.errors import UserError
from bayesnas.identify.dynamics.series import Runs, Scale
from bayesnas.identify.dynamics.simulation import Simulator

DRAWS = 8  # of each member's weights
BAND = 1.96  # deviations either side, for 95%


@dataclass
class Simulation:
    """Arrays `[samples, outputs]`, in the units of the data."""

    mean: np.ndarray
    model_variance: np.ndarray
    noise_variance: np.ndarray

    @property
    def band(self) -> tuple[np.ndarray, np.ndarray]:
        """Where 95% of measurements should lie."""
        reach = BAND * np.sqrt(self.model_variance + self.noise_variance)
        return self.mean - reach, self.mean + reach


class Committee:
    """Each member runs freely on its own outputs, and the prediction is their mean."""

    def __init__(
        self,
        simulator: Simulator,
        scales: tuple[Scale, Scale],
        weights: Tensor,
        variances: Tensor,
        held: Runs,
    ) -> None:
        """`variances` are the posterior's. `held` has the rows that each member never saw."""
        self.simulator, self.weights, self._variances = simulator, weights, variances
        self.input_scale, self.output_scale = scales
        rows = held.mask[..., 0] > 0
        errors = (held.targets - simulator(weights, held.inputs, held.start))[rows]
        inputs, start = held.inputs.flatten(0, 1), held.start.flatten(0, 1)

        def variances_at(scale: float) -> tuple[Tensor, Tensor]:
            model = self._variance(inputs, start, scale)[rows.flatten(0, 1)]
            return model, posterior.noise_variance(errors, model)

        def merit(scale: float) -> float:
            model, noise = variances_at(scale)
            return float(posterior.gaussian_log_density(errors, model + noise).mean())

        self.scale = posterior.best_scale(merit)
        self._noise = variances_at(self.scale)[1]

    @property
    def lags(self) -> int:
        return self.simulator.lags

    def simulate(self, inputs: Any, start: Any) -> Simulation:
        """The outputs that follow `start`, which has those of the first `lags` samples.

        `inputs` is `[samples, inputs]` and covers the start too. One signal may be a vector.
        """
        inputs = _signals("inputs", inputs, self.input_scale)
        start = _signals("start", start, self.output_scale)
        if len(start) != self.lags or len(inputs) <= self.lags:
            raise UserError(
                f"A simulation needs {self.lags} rows of outputs to start from, and more rows of "
                f"inputs than that, but start has {len(start)} and inputs {len(inputs)}."
            )
        mean = self._outputs(self.weights, inputs[None], start[None]).mean((0, 1))
        model = self._variance(inputs[None], start[None], self.scale)[0]
        square = self.output_scale.deviation.square()
        values = self.output_scale.restored(mean), model * square, self._noise * square
        return Simulation(*(value.expand_as(mean).numpy().copy() for value in values))

    def _variance(self, inputs: Tensor, start: Tensor, scale: float) -> Tensor:
        """Over the members and their posteriors, with the same draws at every call."""
        generator = torch.Generator().manual_seed(0)
        drawn = posterior.draws(self.weights, scale * self._variances, DRAWS, generator)
        return posterior.moments(self._outputs(torch.cat(list(drawn)), inputs, start))[1]

    def _outputs(self, weights: Tensor, inputs: Tensor, start: Tensor) -> Tensor:
        return self.simulator(weights, *(x.expand(len(weights), *x.shape) for x in (inputs, start)))


def _signals(name: str, values: Any, scale: Scale) -> Tensor:
    signals = torch.tensor(np.asarray(values), dtype=torch.float64)
    signals = signals[:, None] if signals.ndim == 1 else signals
    if signals.shape[1:] != scale.mean.shape:
        raise UserError(
            f"{name} has shape {tuple(signals.shape)}, and must be [samples, {len(scale.mean)}]."
        )
    if not signals.isfinite().all():
        raise UserError(f"{name} has a value that is not finite.")
    return scale.standard(signals)
