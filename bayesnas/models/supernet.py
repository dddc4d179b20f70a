"""The DARTS supernet: every candidate operation on every edge, each behind a gate."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from bayesnas.bayes.groups import Groups
from bayesnas.bayes.topology import Arc, Topology
from bayesnas.curvature import Gate
from bayesnas.errors import UserError
from bayesnas.models.architecture import INPUTS, Architecture, Layout, Link
from bayesnas.models.cells import CellNetwork
from bayesnas.models.operations import OPERATIONS

KINDS = ("normal", "reduction")


class DartsSupernet(CellNetwork):
    """A cell's gates are one row of `gate`: first its operations', then its edges'.

    The gates at one position in all cells of a kind are a group. Groups are numbered with the
    operations of both kinds first, then the edges of both.
    """

    scale: Tensor
    edge_gates: Tensor
    live_gates: Tensor

    def __init__(
        self,
        input_shape: Sequence[int],
        classes: int,
        *,
        cells: int = 8,
        channels: int = 16,
        nodes: int = 4,
        operations: Sequence[str] = tuple(OPERATIONS),
    ) -> None:
        if not operations or not len(operations) == len(set(operations) & set(OPERATIONS)):
            raise UserError(
                f"space.operations={list(operations)} must list, once each, some of "
                f"{', '.join(OPERATIONS)}."
            )
        edges = [(i, j) for j in range(INPUTS, INPUTS + nodes) for i in range(j)]
        links = tuple(Link(name, *edge) for edge in edges for name in operations)
        layout = Layout(tuple(input_shape), classes, cells, channels)
        super().__init__(Architecture(links, links, layout), affine=False)
        self.links, self.layout = links, layout
        self.gate = Gate(cells, len(links) + len(edges))
        # What earlier cycles made of the gates; see `fold`.
        self.register_buffer("scale", torch.ones_like(self.gate.weight))
        edge_gates = len(links) + torch.arange(len(links)) // len(operations)
        self.register_buffer("edge_gates", edge_gates, persistent=False)
        self.remove(torch.ones(len(KINDS) * len(links), dtype=torch.bool))

    def forward(self, x: Tensor) -> Tensor:
        gates = self.gate() * self.scale
        products = gates[:, :, : len(self.links)] * gates.index_select(2, self.edge_gates)
        live = products.flatten(1).index_select(1, self.live_gates)
        counts = [len(cell.operations) for cell in self.cells]
        return self.run(x, live.split(counts, dim=1), tap=0)[0]

    def remove(self, alive: Tensor) -> None:
        """Delete every operation whose group is not alive, weights and all."""
        rows = alive[: len(KINDS) * len(self.links)].view(len(KINDS), -1).tolist()
        live = []
        for index, cell in enumerate(self.cells):
            for key in list(cell.operations):
                if rows[cell.reduces][int(key)]:
                    live.append(index * len(self.links) + int(key))
                else:
                    del cell.operations[key]
        indices = torch.tensor(live, device=self.scale.device)
        self.register_buffer("live_gates", indices, persistent=False)

    def fold(self) -> None:
        """Set the gates to 1 and leave the function as it is."""
        with torch.no_grad():
            self.scale *= self.gate.weight
            self.gate.weight.fill_(1)

    def balance(self) -> None:
        """Start each node near unit variance, or identities from later nodes drown the rest."""
        targets = torch.tensor([link.target for link in self.links], device=self.scale.device)
        self.scale[:, : len(self.links)] = targets.bincount()[targets].rsqrt()

    def groups(self) -> Groups:
        operations = len(self.links)
        edges = self.gate.weight.shape[1] - operations
        rows = [
            [
                *range(cell.reduces * operations, (cell.reduces + 1) * operations),
                *range(
                    2 * operations + cell.reduces * edges,
                    2 * operations + (cell.reduces + 1) * edges,
                ),
            ]
            for cell in self.cells
        ]
        return Groups(torch.tensor(rows))

    def topology(self) -> Topology:
        """Both kinds of cell as one graph. Every inner node is an output, through the concat."""
        nodes = self.links[-1].target + 1
        starts = [0, nodes]
        return Topology(
            [
                Arc(start + link.source, start + link.target)
                for start in starts
                for link in self.links
            ],
            inputs=[start + node for start in starts for node in range(INPUTS)],
            outputs=[start + node for start in starts for node in range(INPUTS, nodes)],
        )

    def group_names(self) -> list[str]:
        operations = [f"{link.source}-{link.target}/{link.operation}" for link in self.links]
        edges = list(dict.fromkeys(f"{link.source}-{link.target}/edge" for link in self.links))
        return [
            f"{kind}/{name}" for names in (operations, edges) for kind in KINDS for name in names
        ]

    def derive(self, alive: Tensor, variances: Tensor, layout: Layout) -> Architecture:
        """The architecture made of the operations that are alive."""
        count = len(self.links)
        normal, reduction = (
            tuple(
                replace(link, variance=float(variances[start + i]))
                for i, link in enumerate(self.links)
                if alive[start + i]
            )
            for start in (0, count)
        )
        return Architecture(normal, reduction, layout)
