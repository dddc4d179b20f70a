"""The network under compression with its gates: the one module that the trainer holds."""

from typing import Any

import torch
from torch import Tensor, nn

from bayesnas.curvature import Gate
from bayesnas.surgery.prunable import Prunable


class GatedModel(nn.Module):
    """While it is not `active` the gates are skipped, and must be 1.

    In training they have gradients if `learning`, and each sample's have Gaussian `noise`.
    """

    foldable: Tensor

    def __init__(self, prunable: Prunable) -> None:
        super().__init__()
        self.prunable, self.gate = prunable, Gate(len(prunable.keep))
        self.gate.to(next(prunable.model.parameters()))
        self.active, self.learning, self.noise, self.samples = False, False, 0.0, 1
        self.follow()

    def follow(self) -> None:
        """After a cut."""
        self.network, self._gating = self.prunable.model, self.prunable.gating()
        foldable = self.prunable.foldable().to(self.gate.weight.device)
        self.register_buffer("foldable", foldable, persistent=False)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not self.active:
            return self.network(*args, **kwargs)
        gates = self.gate()
        if self.gate.training:
            gates = (gates if self.learning else gates.detach()).where(self.foldable, 1)
            if self.noise:
                gates = gates * gates.new_empty(self.samples, gates.shape[1]).normal_(1, self.noise)
        return self._gating(gates, *args, **kwargs)

    @torch.no_grad()
    def fold(self) -> None:
        """Set the gates to 1 and leave the function as it is."""
        self.prunable.fold(self.gate.weight.where(self.foldable, 1))
        self.gate.weight.fill_(1)
