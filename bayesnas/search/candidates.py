"""What the prior is on in a search: a gate for each candidate, and one for each choice."""

from torch import Tensor, nn

from bayesnas.bayes.priors import HardPrior, Prior
from bayesnas.curvature import gate_curvature
from bayesnas.engine.rounds import Calibration
from bayesnas.models.supernet import Supernet


class Candidates:
    """With `folding`, what a round makes of the gates stays in the function. Without, the gates
    start each round at 1 again, as in the published algorithm.
    """

    def __init__(
        self, supernet: Supernet, calibration: Calibration, method: str, *, folding: bool
    ) -> None:
        self.supernet, self._calibration = supernet, calibration
        self._method, self._folding = method, folding
        self.prior = HardPrior(supernet.groups(), supernet.options.topology())

    def values(self) -> Tensor:
        return self.supernet.gate.weight

    def shrink(self, prior: Prior, step: Tensor | float) -> None:
        prior.shrink(self.values(), step)

    def curvature(self, cycle: int) -> Tensor:
        if self._folding:  # the entropy's threshold has a meaning only for gates at 1
            self.supernet.fold()
        batches, task = self._calibration.draw(cycle), self._calibration.trainer.task

        def measure() -> Tensor:
            return gate_curvature(self.supernet, batches, task, self._method)["gate.weight"]

        return self._calibration.curvature(cycle, batches, measure)

    def cut(self, cycle: int) -> None:
        nn.init.ones_(self.values())
        variances = self.supernet.variances_to_keep()
        self.supernet.remove(self.prior.alive)
        self._calibration.trainer.follow()
        if self._folding:
            self.supernet.balance(variances)
