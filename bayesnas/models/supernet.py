"""A model with a gate on every candidate of its choices, and one on each choice as a whole."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

from bayesnas.bayes.groups import Groups
from bayesnas.curvature import Gate
from bayesnas.models.choice import Choice, gating, named_choices
from bayesnas.models.options import Option, Options
from bayesnas.modules import copy_model


class Supernet(nn.Module):
    """`gate` has the candidates' gates in the model's order, then the choices'.

    The gates of one option are a group, and so are those of the choices that share a decision.
    """

    scale: Tensor
    edge_gates: Tensor
    live_gates: Tensor
    in_cell: Tensor  # for each node, whether it belongs to a cell that cannot vanish

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.options = model, Options(model)
        named = [(name, choice) for name, choice in named_choices(model) if choice.candidates]
        self.names, self.choices = [name for name, _ in named], [choice for _, choice in named]
        self.members = [Option(name, key) for name, choice in named for key in choice.candidates]
        sizes = torch.tensor([len(choice.candidates) for choice in self.choices])
        self.gate = Gate(len(self.members) + len(named))
        # What earlier cycles made of the gates; see `fold`.
        self.register_buffer("scale", torch.ones_like(self.gate.weight))
        edge_gates = len(self.members) + torch.repeat_interleave(sizes)
        self.register_buffer("edge_gates", edge_gates, persistent=False)
        self.register_buffer("live_gates", torch.arange(len(self.members)), persistent=False)
        self._nodes = Groups(_node_numbers(named).repeat_interleave(sizes))
        needed = torch.tensor([bool(c.edge) and not c.optional for c in self.choices])
        in_cell = self._nodes.sum(needed.repeat_interleave(sizes).float()) > 0
        self.register_buffer("in_cell", in_cell, persistent=False)
        for choice, part in zip(self.choices, self.scale.split([*sizes, len(named)]), strict=False):
            if choice.scale is not None:  # from an earlier search
                part.copy_(choice.scale[0])
                choice.scale = None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with gating(self.choices, self._factors()):
            return self.model(*args, **kwargs)

    def remove(self, alive: Tensor) -> None:
        """Delete every candidate whose group is not alive, weights and all."""
        kept = self.options.kept(alive)
        for name, choice in zip(self.names, self.choices, strict=True):
            for key in [key for key in choice.candidates if (name, key) not in kept]:
                del choice.candidates[key]
        live = [index for index, option in enumerate(self.members) if option in kept]
        self.live_gates = self.edge_gates.new_tensor(live)

    def fold(self) -> None:
        """Set the gates to 1 and leave the function as it is."""
        with torch.no_grad():
            self.scale *= self.gate.weight
            self.gate.weight.fill_(1)

    def variances(self) -> Tensor:
        """Each node's, if its terms were independent and of unit variance."""
        squares = self.scale.new_zeros(len(self.members))
        squares[self.live_gates] = self._factors().detach()[0].square()
        return self._nodes.sum(squares)

    def variances_to_keep(self) -> Tensor:
        """A cell's nodes go back to 1. Norms hide how the penalty shrinks them from all but the
        identities, which would fade. The size of any other node is part of the function.
        """
        return self.variances().masked_fill(self.in_cell, 1)

    def balance(self, variances: Tensor | float = 1.0) -> None:
        """Rescale the nodes to these `variances`.

        Otherwise identities from later nodes drown the rest at first, and later a node that has
        lost operations fades, and so loses more.
        """
        now = self.variances()
        factors = (variances / now).sqrt().where(now > 1e-12, 1)
        self.scale[: len(self.members)] *= self._nodes.spread(factors)

    def groups(self) -> Groups:
        number = self.options.number
        edges = {name: len(number) + index for index, name in enumerate(self.options.edges)}
        index = [*(number[member] for member in self.members), *(edges[n] for n in self.names)]
        return Groups(torch.tensor(index))

    def ungated(self) -> nn.Module:
        """A copy of the model that computes the same on its own."""
        model = copy_model(self.model)
        live = [choice for _, choice in named_choices(model) if choice.candidates]
        parts = self._factors().detach().split([len(choice.candidates) for choice in live], dim=1)
        for choice, part in zip(live, parts, strict=True):
            choice.scale = part.clone()
        return model

    def _factors(self) -> Tensor:
        gates = self.gate() * self.scale
        products = gates[:, : len(self.members)] * gates.index_select(1, self.edge_gates)
        return products.index_select(1, self.live_gates)


def _node_numbers(named: list[tuple[str, Choice]]) -> Tensor:
    """The sum that each choice is a term of. Every copy of a cell has sums of its own."""
    numbers: dict[object, int] = {}
    copies: Counter[str] = Counter()
    nodes = []
    for name, choice in named:
        copies[name] += 1
        place = (choice.edge.cell, choice.edge.target) if choice.edge else name
        nodes.append(numbers.setdefault((place, copies[name]), len(numbers)))
    return torch.tensor(nodes)
