"""A budget of milliseconds, as a limit that the controller keeps."""

import copy

from torch import Tensor, nn

from bayesnas.bayes.budget import Limit, resolve
from bayesnas.compress.settings import CompressSettings
from bayesnas.engine.hardware import Hardware
from bayesnas.engine.latency import Latency
from bayesnas.engine.workload import Workload
from bayesnas.surgery.prunable import Prunable
from bayesnas.task import Batch


def timed_batch(work: Workload, settings: CompressSettings) -> Batch:
    return work.task.for_inference(work.example.repeated(settings.latency_batch))


def latency_limit(
    network: Prunable, work: Workload, budget: float, settings: CompressSettings, hardware: Hardware
) -> Limit:
    batch = timed_batch(work, settings)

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
