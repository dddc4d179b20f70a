"""From a budget to the limits that the controller keeps."""

import copy

import torch
from torch import Tensor, nn

from bayesnas.bayes.budget import Limit, resolve
from bayesnas.compress.settings import DEFAULT_MACS, CompressSettings
from bayesnas.engine.hardware import Hardware
from bayesnas.engine.latency import Latency
from bayesnas.graph.cost_model import Cost
from bayesnas.graph.prunable import Prunable

SLACK = 0.03
# Prices rise a little faster than MACs: training makes up for more of a unit that many MACs
# depend on than its curvature suggests.
PRICE_POWERS = {"macs": 1.25, "params": 1.0}


def limits_of(
    network: Prunable,
    dense: nn.Module,
    example: Tensor,
    settings: CompressSettings,
    hardware: Hardware,
) -> list[Limit]:
    """`dense` is the model as it was given, which may run faster than its captured form."""
    limits = []
    for name, budget in (settings.budget.given() or {"macs": DEFAULT_MACS}).items():
        if name == "latency":
            latency, work = _latency(network, dense, timed_batch(example, settings), hardware)
            target = resolve(budget, latency.dense)
            # No slack: a width is worth more round than closer to the budget.
            limits.append(Limit(name, latency, work.marginal, target, geometric=True, decimals=3))
        else:
            limits.append(_counted(name, getattr(network, name), budget, network.keep))
    return limits


def timed_batch(example: Tensor, settings: CompressSettings) -> Tensor:
    return example[torch.arange(settings.latency_batch) % len(example)]


def _counted(name: str, cost: Cost, budget: float, everything: Tensor) -> Limit:
    def size(keep: Tensor) -> float:
        return float(cost(keep))

    def prices(keep: Tensor) -> Tensor:
        return cost.marginal(keep) ** PRICE_POWERS[name]

    target = resolve(budget, size(everything))
    return Limit(name, size, prices, target, slack=SLACK, geometric=True)


def _latency(
    network: Prunable, dense: nn.Module, inputs: Tensor, hardware: Hardware
) -> tuple[Latency, Cost]:
    def build(keep: Tensor) -> nn.Module:
        smaller = copy.copy(network)
        if not keep.equal(network.keep):
            smaller.cut(keep)
        return smaller.model

    with hardware.autocast():
        work = network.time_cost(inputs)
    hardware.place(dense)
    least = network.legalise(~network.keep, -work.marginal(network.keep))
    latency = Latency(
        work,
        lambda: network.keep,
        build,
        dense=dense,
        least=least,
        inputs=inputs,
        hardware=hardware,
    )
    return latency, work
