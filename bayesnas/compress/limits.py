"""From a budget to the limits that the controller keeps."""

import copy

import torch
from torch import Tensor, nn

from bayesnas.bayes.budget import Limit, resolve
from bayesnas.compress.settings import DEFAULT_MACS, CompressSettings
from bayesnas.engine.hardware import Hardware
from bayesnas.graph.cost_model import Cost
from bayesnas.graph.latency import milliseconds
from bayesnas.graph.prunable import Prunable

SLACK = 0.03
LATENCY_MARGIN = 1.02  # so that a second measurement is under the budget too


def limits_of(
    network: Prunable,
    dense: nn.Module,
    example: Tensor,
    settings: CompressSettings,
    hardware: Hardware,
) -> list[Limit]:
    limits = []
    for name, budget in (settings.budget.given() or {"macs": DEFAULT_MACS}).items():
        if name == "latency":
            latency = Latency(network, dense, timed_batch(example, settings), hardware)
            target = resolve(budget, latency.dense)
            # No slack: a width is worth more round than closer to the budget.
            limits.append(
                Limit(name, latency, latency.marginal, target, geometric=True, decimals=3)
            )
        else:
            limits.append(_counted(name, getattr(network, name), budget, network.keep))
    return limits


def timed_batch(example: Tensor, settings: CompressSettings) -> Tensor:
    return example[torch.arange(settings.latency_batch) % len(example)]


def _counted(name: str, cost: Cost, budget: float, everything: Tensor) -> Limit:
    def size(keep: Tensor) -> float:
        return float(cost(keep))

    target = resolve(budget, size(everything))
    return Limit(name, size, cost.marginal, target, slack=SLACK, geometric=True)


class Latency:
    """Milliseconds a batch for any set of units.

    The smallest network and the present one are timed, each against the dense one so that the
    machine's load cancels. Between them, time follows the operators' widths.
    """

    def __init__(
        self, network: Prunable, dense: nn.Module, inputs: Tensor, hardware: Hardware
    ) -> None:
        self._network, self._reference = network, dense
        self._inputs, self._hardware = inputs, hardware
        with hardware.autocast():
            self._work = network.time_cost(inputs)
        self.marginal = self._work.marginal
        least = copy.copy(network)
        least.cut(least.legalise(~least.keep, -self.marginal(least.keep)))
        self.dense, least_time = self._timed(least.model)
        self._least = float(self._work(least.keep)), least_time
        self._timed_keep, self._now = network.keep, (float(self._work(network.keep)), self.dense)

    def __call__(self, keep: Tensor) -> float:
        network = self._network
        if not network.keep.equal(self._timed_keep):
            reference, present = self._timed(network.model)
            time = LATENCY_MARGIN * self.dense * present / reference
            self._timed_keep, self._now = network.keep, (float(self._work(network.keep)), time)
        (least_work, least_time), (work, time) = self._least, self._now
        share = (float(self._work(keep)) - least_work) / max(work - least_work, 1)
        return least_time + share * max(time - least_time, 0)

    def _timed(self, model: nn.Module) -> list[float]:
        hardware = self._hardware
        with hardware.autocast():
            times = torch.tensor(milliseconds([self._reference, model], self._inputs))
        hardware.share([times])
        return times.tolist()
