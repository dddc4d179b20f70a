"""From a budget to the limits that the controller keeps."""

import copy

from torch import Tensor, nn

from bayesnas.bayes.budget import Limit, resolve
from bayesnas.compress.settings import DEFAULT_MACS, CompressSettings
from bayesnas.engine.hardware import Hardware
from bayesnas.engine.latency import Latency
from bayesnas.engine.workload import Workload
from bayesnas.surgery.cost_model import Cost
from bayesnas.surgery.prunable import Prunable
from bayesnas.task import Batch

SLACK = 0.03
# Prices rise a little faster than MACs: training makes up for more of a unit that many MACs
# depend on than its curvature suggests.
PRICE_POWERS = {"macs": 1.25, "params": 1.0}


def limits_of(
    network: Prunable, work: Workload, settings: CompressSettings, hardware: Hardware
) -> list[Limit]:
    limits = []
    for name, budget in (settings.budget.given() or {"macs": DEFAULT_MACS}).items():
        if name == "latency":
            limits.append(_timed(network, work, budget, timed_batch(work, settings), hardware))
        else:
            limits.append(_counted(name, getattr(network, name), budget, network))
    return limits


def timed_batch(work: Workload, settings: CompressSettings) -> Batch:
    return work.task.for_inference(work.example.repeated(settings.latency_batch))


def _counted(name: str, cost: Cost, budget: float, network: Prunable) -> Limit:
    def size(keep: Tensor) -> float:
        return float(cost(keep | network.locked))

    def prices(keep: Tensor) -> Tensor:
        return cost.marginal(keep) ** PRICE_POWERS[name] * ~network.locked

    target = resolve(budget, size(network.keep))
    return Limit(name, size, prices, target, slack=SLACK, geometric=True)


def _timed(
    network: Prunable, work: Workload, budget: float, batch: Batch, hardware: Hardware
) -> Limit:
    def build(keep: Tensor) -> nn.Module:
        smaller = copy.copy(network)
        if not keep.equal(network.keep):
            smaller.cut(keep)
        return smaller.model

    with hardware.autocast():
        cost = network.time_cost(batch)
    latency = Latency(
        lambda keep: cost(keep | network.locked),
        lambda: network.keep,
        build,
        dense=work.model,
        least=network.legalise(~network.keep, -cost.marginal(network.keep)),
        inputs=batch,
        hardware=hardware,
    )

    def prices(keep: Tensor) -> Tensor:
        return cost.marginal(keep) * ~network.locked

    # No slack: a width is worth more round than closer to the budget.
    target = resolve(budget, latency.dense)
    return Limit("latency", latency, prices, target, geometric=True, decimals=3)
