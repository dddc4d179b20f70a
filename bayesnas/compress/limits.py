"""From a budget to the limits that the controller keeps."""

from torch import Tensor

from bayesnas.bayes.budget import Limit, resolve
from bayesnas.compress.latency_limit import Finish, latency_limit
from bayesnas.compress.settings import DEFAULT_MACS, CompressSettings
from bayesnas.engine.hardware import Hardware
from bayesnas.engine.workload import Workload
from bayesnas.surgery.cost_model import Cost
from bayesnas.surgery.prunable import Prunable

SLACK = 0.03
# With training, prices rise a little faster than MACs: it makes up for more of a unit that many
# MACs depend on than its curvature suggests.
PRICE_POWERS = {"macs": 1.25, "params": 1.0}


def limits_of(
    network: Prunable,
    work: Workload,
    settings: CompressSettings,
    hardware: Hardware,
    finish: Finish | None = None,
) -> list[Limit]:
    limits = []
    for name, budget in (settings.budget.sizes() or {"macs": DEFAULT_MACS}).items():
        if name == "latency":
            limits.append(latency_limit(network, work, budget, settings, hardware, finish))
        else:
            limits.append(counted_limit(name, budget, network, settings))
    return limits


def counted_limit(name: str, budget: float, network: Prunable, settings: CompressSettings) -> Limit:
    cost: Cost = getattr(network, name)
    power = PRICE_POWERS[name] if settings.epochs else 1

    def size(keep: Tensor) -> float:
        return float(cost(keep | network.locked))

    def prices(keep: Tensor) -> Tensor:
        return cost.marginal(keep) ** power * ~network.locked

    target = resolve(budget, size(network.keep))
    return Limit(name, size, prices, target, slack=SLACK, geometric=True)
