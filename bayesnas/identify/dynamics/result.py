"""What an identification gives, and its score on test records."""

from dataclasses import dataclass

import numpy as np

from bayesnas.identify.dynamics.committee import Committee, Simulation
from bayesnas.identify.dynamics.records import Record


@dataclass
class FreeRun:
    """One output's free run. `rows` are the table's, and the arrays have a value for each."""

    rows: range
    measured: np.ndarray
    simulation: Simulation

    @property
    def rmse(self) -> float:
        return float(np.sqrt(np.mean((self.measured - self.simulation.mean) ** 2)))

    @property
    def coverage(self) -> float:
        """The share of measurements inside the 95% band."""
        lower, upper = self.simulation.band
        return float(np.mean((lower <= self.measured) & (self.measured <= upper)))


@dataclass
class DynamicsResult:
    model: Committee
    tests: dict[str, FreeRun]  # by output column
    validation_rmse: float  # of each member on its held-out block, which also chose it
    support: dict[str, dict[int, float]]  # by column and lag: the share of members that keep it
    saturation: dict[str, list[float]]  # by output: the levels that its simulation stops at
    params: int

    @property
    def rmse(self) -> float | None:
        """Over all test rows and outputs, if there are any."""
        errors = [test.measured - test.simulation.mean for test in self.tests.values()]
        return float(np.sqrt(np.mean(np.concatenate(errors) ** 2))) if errors else None

    @property
    def lags(self) -> dict[str, list[int]]:
        """For each column, the lags that most members keep."""
        return {
            name: [lag for lag, share in shares.items() if share > 0.5]
            for name, shares in self.support.items()
        }


def free_runs(model: Committee, record: Record) -> dict[str, FreeRun]:
    start, measured = record.outputs.tensor_split([model.lags])
    whole = vars(model.simulate(record.inputs, start)).values()
    rows = range(record.first + model.lags, record.first + len(record))
    return {
        name: FreeRun(rows, measured[:, i].numpy(), Simulation(*(array[:, i] for array in whole)))
        for i, name in enumerate(record.output_names)
    }
