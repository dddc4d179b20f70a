"""The networks that a run keeps on its way down."""

import copy
from collections.abc import Sequence

from torch import nn

from bayesnas.engine.observer import State
from bayesnas.engine.trainer import within
from bayesnas.graph.prunable import Prunable


class Snapshots(nn.ModuleDict):
    """A copy of the first network within each fraction of the dense MACs. Checkpoints hold them."""

    def __init__(self, network: Prunable, fractions: Sequence[float]) -> None:
        super().__init__()
        self._dense = copy.copy(network)
        self._fractions = {str(index): fraction for index, fraction in enumerate(fractions)}

    def take(self, network: Prunable) -> None:
        share = network.macs(network.keep) / network.macs(self._dense.keep)
        for key, fraction in self._fractions.items():
            if key not in self and share <= fraction:
                self._add(key, network)

    def reshape(self, state: State) -> None:
        for key in self._fractions:
            if f"{key}.keep" in state:
                network = copy.copy(self._dense)
                network.restore(state[f"{key}.keep"], within(state, f"{key}.model"))
                self._add(key, network)

    def models(self) -> dict[float, nn.Module]:
        taken = {fraction: key for key, fraction in self._fractions.items() if key in self}
        return {size: self[key].get_submodule("model").eval() for size, key in taken.items()}

    def _add(self, key: str, network: Prunable) -> None:
        self[key] = nn.ModuleDict({"model": copy.deepcopy(network.model)})
        self[key].register_buffer("keep", network.keep.clone())
