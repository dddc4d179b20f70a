"""The equations that were found, integrated from the start of each trajectory."""

from collections.abc import Mapping, Sequence
from itertools import count

import numpy as np
import pandas as pd
import sympy
from scipy.integrate import solve_ivp

from bayesnas.identify.equations.trajectories import Trajectory

MARGIN = 10  # a solution ends once it is this many times the data's range away from them
MOST_CALLS = 200_000  # over all trajectories; a wrong equation may be stiff


def integrate(
    rates: Mapping[str, sympy.Expr], inputs: Sequence[str], trajectories: Sequence[Trajectory]
) -> pd.DataFrame:
    """A row for each sample of each state in `rates`. The other inputs follow the data."""
    places = [inputs.index(name) for name in rates]
    function = sympy.lambdify([*map(sympy.Symbol, inputs)], [*rates.values()], dummify=True)
    reach = MARGIN * np.ptp(np.concatenate([x.states for x in trajectories]), axis=0)[places]

    def solution(trajectory: Trajectory) -> np.ndarray:
        times, calls = trajectory.times, count()
        start = trajectory.curve(times[0])[places]

        def slope(time: float, state: np.ndarray) -> np.ndarray:
            """NaN makes the solver return what it has."""
            if next(calls) > MOST_CALLS / len(trajectories) or (abs(state - start) > reach).any():
                return state * np.nan
            values = trajectory.curve(time)
            values[places] = state
            return np.array(function(*values), dtype=float)

        options = {"first_step": times[1] - times[0], "rtol": 1e-6, "atol": 1e-9 * reach}
        with np.errstate(all="ignore"):
            solved = solve_ivp(slope, times[[0, -1]], start, t_eval=times, **options)
        values = np.full((len(places), len(times)), np.nan)
        values[:, : len(solved.t)] = np.reshape(solved.y, (len(places), -1))
        return values

    frames = []
    for number, trajectory in enumerate(trajectories, 1):
        for name, place, simulated in zip(rates, places, solution(trajectory), strict=True):
            columns = {"output": name, "trajectory": number, "time": trajectory.times}
            values = {"measured": trajectory.states[:, place], "simulated": simulated}
            frames.append(pd.DataFrame(columns | values))
    return pd.concat(frames)
