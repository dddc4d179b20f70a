"""From columns to a model that simulates them."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bayesnas.bayes.updates import posterior_variance
from bayesnas.engine.hardware import Hardware
from bayesnas.engine.observer import CycleReport, Observer
from bayesnas.errors import UserError
from bayesnas.identify.dynamics.committee import Committee
from bayesnas.identify.dynamics.fitting import MOST_ROWS, SimulationFitter
from bayesnas.identify.dynamics.pruning import LagsAndUnits
from bayesnas.identify.dynamics.records import split
from bayesnas.identify.dynamics.result import DynamicsResult, free_runs
from bayesnas.identify.dynamics.series import Series
from bayesnas.identify.dynamics.settings import Dynamics
from bayesnas.identify.dynamics.simulation import Simulator
from bayesnas.identify.dynamics.steppers import Lstm, Perceptron, Stepper
from bayesnas.identify.dynamics.training import DynamicsTraining
from bayesnas.identify.settings import IdentifyCommand, TableSource
from bayesnas.settings import Training

MOST_VALUES = 2**27  # in the Jacobians, which are float64


def identify_dynamics(
    table: Mapping[str, Any],
    inputs: Sequence[str],
    outputs: Sequence[str],
    *,
    validation: float = TableSource.validation,
    seed: int = 0,
    **settings: Any,
) -> DynamicsResult:
    """A model of how the columns `outputs` follow from their own past and from `inputs`.

    Args:
        table: columns by name, such as a dict of arrays or a pandas `DataFrame`. Rows are
            samples at equal steps of time.
        validation: the share of the training rows in each held-out block.
        settings: those of `Dynamics`.
    """
    command = IdentifyCommand(
        "dynamics",
        TableSource(validation=validation),
        list(inputs),
        list(outputs),
        seed,
        dynamics=Dynamics(**settings),
    )
    with torch.random.fork_rng([]):
        return Identification(table, command, Hardware(Training(device="cpu"))).run(Observer())


class Identification:
    """Making one refuses data and sizes that cannot work."""

    def __init__(
        self, table: Mapping[str, Any], command: IdentifyCommand, hardware: Hardware
    ) -> None:
        dynamics = command.dynamics
        records, self._tests = split(table, command.inputs, command.outputs, dynamics)
        self.inputs, self.outputs = records[0].input_names, records[0].output_names
        folds = max(2, round(1 / command.dataset.validation))
        self.series = series = Series(records, dynamics.lags, folds)
        self._saturated = series.saturated() & dynamics.saturation
        self._regressors = [(n, lag) for lag in range(dynamics.lags, -1, -1) for n in self.inputs]
        self._regressors += [(n, lag) for lag in range(dynamics.lags, 0, -1) for n in self.outputs]
        stepper = self._stepper(dynamics)
        self.simulator = Simulator(stepper, dynamics.lags, series.limits(self._saturated))

        self._seed = partial(hardware.seed, command.seed)
        self._seed()
        self.fitter = SimulationFitter(self.simulator, series, dynamics)
        ages = [lag if name in self.outputs else 1 for name, lag in self._regressors]
        self.parts = LagsAndUnits(self.fitter, ages, self._seed)
        self._held = series.runs(series.held)

    def run(self, observer: Observer) -> DynamicsResult:
        fitter, series, networks = self.fitter, self.series, self.fitter.networks
        training = DynamicsTraining(fitter, self.parts, self._seed, observer)
        for report in training.run():
            self._report(observer, training.step, report)

        squares = self._held_out_squares().unflatten(0, (-1, series.folds))
        members = squares.mean(2).argmin(0) * series.folds + torch.arange(series.folds)
        self._seed(4)
        local = fitter.quadratic(fitter.dynamics.horizon)
        curvature = torch.zeros_like(networks.weight)
        curvature.scatter_(1, local.chosen, local.curvature.diagonal(0, 1, 2))
        model = Committee(
            self.simulator,
            (series.input_scale, series.output_scale),
            networks.weight[members],
            posterior_variance(networks.variance, curvature)[members],
            self._held,
        )
        squares = squares.flatten(0, 1)[members] * series.output_scale.deviation.square()
        levels = series.output_scale.restored(torch.stack(self.simulator.limits))
        return DynamicsResult(
            model,
            {
                name: test
                for record in self._tests
                for name, test in free_runs(model, record).items()
            },
            float(squares.mean().sqrt()),
            self._support(members),
            {
                name: level[stuck].tolist()
                for name, level, stuck in zip(
                    self.outputs, levels.T, self._saturated.T, strict=True
                )
                if stuck.any()
            },
            int(model.weights.count_nonzero()),
        )

    def _stepper(self, dynamics: Dynamics) -> Stepper:
        regressors, outputs, widths = len(self._regressors), len(self.outputs), dynamics.widths
        stepper = (
            Lstm(regressors, widths[0], outputs)
            if dynamics.model == "lstm"
            else Perceptron(regressors, widths, outputs, dynamics.activation)
        )
        networks, rows = dynamics.restarts * self.series.folds, len(self.series.outputs)
        if (
            networks * stepper.size * max(stepper.size, outputs * min(rows, MOST_ROWS))
            > MOST_VALUES
        ):
            raise UserError(
                f"{networks} networks of {stepper.size:,} weights are too large to fit together: "
                "lower dynamics.hidden, dynamics.lags or dynamics.restarts."
            )
        return stepper

    def _held_out_squares(self) -> Tensor:
        """Each network's mean squared error in a free run through its held-out blocks."""
        held = self._held.of(self.fitter.folds)
        outputs = self.simulator(self.fitter.networks.weight, held.inputs, held.start)
        return held.mean(held.errors(outputs).square())

    def _support(self, members: Tensor) -> dict[str, dict[int, float]]:
        shares = self.parts.prior.alive.view(len(self.fitter.folds), -1)[members].double().mean(0)
        support: dict[str, dict[int, float]] = {n: {} for n in [*self.inputs, *self.outputs]}
        for (name, lag), share in reversed(list(zip(self._regressors, shares, strict=False))):
            support[name][lag] = float(share)
        return support

    def _report(self, observer: Observer, step: int, report: CycleReport) -> None:
        networks = len(self.fitter.folds)
        loss = float(self._held_out_squares().mean(1).median()) / 2
        lags = len(self._regressors)
        kept = int(report.alive.view(networks, -1)[:, :lags].sum(1).median())
        observer.scalars(step, {"validation/loss": loss, "size/lags": kept})
        line = f"{kept} of {lags} lags, held-out loss {loss:.3g}"
        observer.log(f"cycle {report.cycle}: {line} (medians of {networks} networks)")
