"""The network that a search's budget bounds."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from bayesnas.bayes.budget import Limit, resolve
from bayesnas.bayes.priors import HardPrior
from bayesnas.engine.hardware import Hardware
from bayesnas.engine.latency import Latency
from bayesnas.graph.cost import count_macs, count_params
from bayesnas.kernels.dispatch import as_exported
from bayesnas.models.architecture import Architecture
from bayesnas.models.cells import FoundNetwork
from bayesnas.models.choice import narrowed
from bayesnas.models.links import Layout
from bayesnas.models.option_cost import OptionCosts
from bayesnas.models.options import Options
from bayesnas.models.spaces import SPACES
from bayesnas.search.settings import SearchSettings
from bayesnas.task import Batch


class BudgetedNetwork:
    """`model` has every option. Timing needs it on the device; counting does not."""

    def __init__(self, model: nn.Module, example: Batch, options: Options) -> None:
        self.model, self.example, self.options = model, example, options
        self.costs = OptionCosts(model, options, example)

    def sizes(self, alive: Tensor) -> dict[str, int]:
        return {"params": int(self.costs.params(alive)), "macs": int(self.costs.macs(alive))}

    def counted(self, alive: Tensor) -> dict[str, int]:
        """As `sizes`, but exact even where candidates share weights."""
        model = self.narrowed(alive)
        return {"params": count_params(model), "macs": count_macs(model, self.example)}

    def narrowed(self, alive: Tensor) -> nn.Module:
        kept = self.options.kept(alive)
        return narrowed(self.model, lambda *option: option in kept)

    def limits(
        self,
        budget: dict[str, float],
        prior: HardPrior,
        settings: SearchSettings,
        hardware: Hardware,
    ) -> list[Limit]:
        limits, members = [], prior.members()
        for name, bound in budget.items():
            size: Callable[[Tensor], float]
            if name == "latency":
                size, costs = self._latency(prior, settings.latency_batch, hardware)
            else:
                size, costs = (counter := getattr(self.costs, name)), counter.costs
            # Curvature adds up over the supernet's copies of an option, so its cost must too.
            costs = functional.pad(costs / self.costs.copies, (0, len(self.options.edges)))
            priced = costs * members
            target = resolve(bound, size(prior.alive))
            decimals = 3 if name == "latency" else 0
            limits.append(Limit(name, size, priced.mul, target, decimals=decimals))
        return limits

    def _latency(self, prior: HardPrior, batch: int, hardware: Hardware) -> tuple[Latency, Tensor]:
        inputs = self.example.take([0] * batch)
        with hardware.autocast(), as_exported():
            work = self.costs.time(inputs)
        hardware.share([work.costs])
        latency = Latency(
            work,
            lambda: prior.alive,
            lambda alive: _AsExported(self.narrowed(alive)),
            dense=_AsExported(self.model),
            least=prior.skeleton(work.costs.argsort(descending=True, stable=True)),
            inputs=inputs,
            hardware=hardware,
        )
        return latency, work.costs


def network_to_train(
    searched: Architecture, data: Layout | None, settings: SearchSettings
) -> Architecture:
    """With every option. `data` has its shape, classes and stem, if not those of the search."""
    space = SPACES[searched.space]
    usual: dict[str, Any] = {"cells": space.cells, "channels": space.channels}
    if not space.proxy:
        usual = {"cells": searched.network.cells, "channels": searched.network.channels}
    layout = replace(data or searched.network, **usual | settings.network.given())
    return replace(searched, network=layout)


def budgeted_cells(
    architecture: Architecture, options: Options, device: torch.device | str
) -> BudgetedNetwork:
    with torch.device(device):
        example = torch.randn(1, *architecture.network.input_shape)
        model = FoundNetwork(architecture)
    return BudgetedNetwork(model, Batch((example,)), options)


class _AsExported(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with as_exported():
            return self.model(*args, **kwargs)
