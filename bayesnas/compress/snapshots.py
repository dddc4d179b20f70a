"""The networks that a run keeps on its way down."""

import copy
from collections.abc import Sequence

from bayesnas.compress.curve import Curve
from bayesnas.engine.observer import State, within
from bayesnas.modules import copy_model
from bayesnas.surgery.prunable import Prunable


class Snapshots:
    """A network within each fraction of the dense MACs. Checkpoints hold them."""

    def __init__(self, network: Prunable, fractions: Sequence[float]) -> None:
        self._dense = copy.copy(network) if fractions else None
        self._fractions = fractions
        self.taken: dict[float, Prunable] = {}

    def take_from(self, curve: Curve, down_to: float) -> None:
        """Before a cut to the share `down_to`, each fraction on its way gets a cut of its own."""
        for fraction in self._fractions:
            if fraction not in self.taken and fraction >= max(down_to, curve.least):
                self.taken[fraction] = curve.at(fraction)

    def take(self, network: Prunable) -> None:
        share = network.share(network.keep)
        for fraction in self._fractions:
            if fraction not in self.taken and share <= fraction:
                self.taken[fraction] = snapshot = copy.copy(network)
                snapshot.model = copy_model(network.model)

    def state_dict(self) -> State:
        return {
            f"{self._fractions.index(fraction)}.{key}": value
            for fraction, network in self.taken.items()
            for key, value in network.state_dict().items()
        }

    def load_state_dict(self, state: State, /) -> None:
        for index, fraction in enumerate(self._fractions):
            if self._dense is not None and (own := within(state, str(index))):
                self.taken[fraction] = copy.copy(self._dense)
                self.taken[fraction].load_state_dict(own)
