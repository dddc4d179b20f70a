"""The steps and cycles of a dynamics run in their order, with its checkpoints."""

from collections.abc import Callable, Iterator

import torch

from bayesnas.engine.cycle import Cycle
from bayesnas.engine.observer import CycleReport, Observer, State, within
from bayesnas.errors import Stopped
from bayesnas.identify.dynamics.fitting import SimulationFitter
from bayesnas.identify.dynamics.pruning import LagEvidence, LagsAndUnits

WARMUP_HORIZONS = (1,) * 6 + (8,) * 6 + (32,) * 6  # a long simulation is chaotic to start from
STEPS_A_CYCLE = 2


class DynamicsTraining:
    """Each step is seeded by its number, so a resumed run repeats an unbroken one."""

    def __init__(
        self,
        fitter: SimulationFitter,
        parts: LagsAndUnits,
        seed: Callable[..., None],
        observer: Observer,
    ) -> None:
        self._fitter, self._seed, self._observer, self.step = fitter, seed, observer, 0
        prior, rounds = parts.prior, fitter.dynamics.cycles
        self._cycle = Cycle(prior, parts, LagEvidence(prior), rounds, fit=self._fit)

    def run(self) -> Iterator[CycleReport]:
        """Go on from the observer's checkpoint, if it has one. A last fit follows the last cut."""
        if (state := self._observer.restore()) is not None:
            self._load(state)
        for report in self._cycle.run():
            yield report
            self._observer.save(self._state)
        self._fit(self._cycle.rounds + 1)

    def _fit(self, cycle: int) -> None:
        observer, longest = self._observer, self._fitter.dynamics.horizon
        while self.step < _steps_until(cycle):
            self._seed(0, self.step)
            horizon = min([longest, *WARMUP_HORIZONS[self.step : self.step + 1]])
            loss = self._fitter.step(horizon)
            self.step += 1
            observer.progress(self.step, _steps_until(self._cycle.rounds + 1))
            observer.scalars(self.step, {"train/loss": loss})
            stop = observer.stop_requested
            if stop or observer.checkpoint_due():
                observer.save(self._state)
            if stop:
                raise Stopped

    def _state(self) -> State:
        cycle = {f"cycle.{key}": value for key, value in self._cycle.state_dict().items()}
        model = self._fitter.networks.state_dict(prefix="model.")
        return model | cycle | {"step": torch.tensor(self.step)}

    def _load(self, state: State) -> None:
        self._fitter.networks.load_state_dict(within(state, "model"))
        self._cycle.load_state_dict(within(state, "cycle"))
        self.step = int(state["step"])


def _steps_until(cycle: int) -> int:
    return len(WARMUP_HORIZONS) + STEPS_A_CYCLE * cycle
