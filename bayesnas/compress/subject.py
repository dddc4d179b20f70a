"""The network under compression, as the one module that a trainer holds from start to end."""

import torch
from torch import Tensor, nn

from bayesnas.curvature import Gate
from bayesnas.engine.observer import State
from bayesnas.engine.trainer import within
from bayesnas.graph.prunable import Cut, Prunable


class NoisyGate(Gate):
    """In training, each sample's gates are multiplied by Gaussian noise about 1."""

    noise, samples, learning = 0.0, 1, True

    def forward(self) -> Tensor:
        if not self.training:
            return super().forward()
        gates = self.weight[None] if self.learning else self.weight.detach()[None]
        if self.noise:
            return gates * gates.new_empty(self.samples, len(self.weight)).normal_(1, self.noise)
        return gates


class Subject(nn.Module):
    keep: Tensor

    def __init__(self, network: Prunable) -> None:
        super().__init__()
        self.network, self.gating = network, True
        self.gated = network.gated(NoisyGate(len(network.keep)))
        self.register_buffer("keep", network.keep.clone())

    @property
    def gate(self) -> NoisyGate:
        assert isinstance(self.gated.gates, NoisyGate)
        return self.gated.gates

    def forward(self, inputs: Tensor) -> Tensor:
        """With `gating` off, training skips the gates, which must then be 1."""
        self.gate.samples = len(inputs)
        return (self.gated if self.gating or not self.training else self.network.model)(inputs)

    def fold(self) -> None:
        """Set the gates to 1 and leave the function as it is."""
        self.network.fold(self.gate.weight)
        nn.init.ones_(self.gate.weight)
        self._follow()

    def cut(self, keep: Tensor, inputs: Tensor, *, refit: bool) -> Cut:
        """The gates must be folded. What the removed units gave on `inputs` is made up for."""
        cut = self.network.cut(keep, carry=inputs, refit=refit)
        self._follow()
        return cut

    def restore(self, state: State) -> None:
        self.network.restore(state["keep"], within(state, "gated.network"))
        self._follow()

    @torch.no_grad()
    def _follow(self) -> None:
        self.keep.copy_(self.network.keep)
        self.gated = self.network.gated(self.gate)
