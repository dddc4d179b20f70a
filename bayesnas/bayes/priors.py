"""Zero-mean Gaussian priors on the groups of one tensor.

Each group has a switch `s`, and a prior turns the switches into variances `gamma`. Training
under the penalty `sum(omega * norm(w_group))` alternates with updates of `omega` and `s`.
"""

from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor, nn

from bayesnas.bayes import updates
from bayesnas.bayes.groups import Groups
from bayesnas.bayes.topology import Topology

SETTLING_STEPS = 60
CEILING = 1e12  # of switches and curvatures, so that their product is finite even at T = 0

Rounding = Callable[[Tensor], Tensor]  # from a mask of groups to one that can be built


class Prior(nn.Module):
    """One grouping gives the group prior, or the single prior if each element is a group.

    Several give the fused prior, whose groups are numbered one grouping after another.
    """

    switch: Tensor
    omega: Tensor
    alive: Tensor
    threshold = updates.ZERO_ENTROPY  # without a budget, a group goes at this variance

    def __init__(self, *groupings: Groups) -> None:
        super().__init__()
        self.groupings = cast(list[Groups], nn.ModuleList(groupings))
        self.counts = [groups.count for groups in groupings]
        self.register_buffer("switch", torch.ones(sum(self.counts)))
        self.register_buffer("omega", torch.ones(sum(self.counts)))
        self.register_buffer("alive", torch.ones(sum(self.counts), dtype=torch.bool))

    def variance(self, switch: Tensor | None = None) -> Tensor:
        """Each group's variance, for the current switches or the given ones."""
        return (self.switch if switch is None else switch) * self.alive

    def element_variance(self, switch: Tensor | None = None) -> Tensor:
        """An element is off as soon as any of its groups is."""
        return updates.in_series(*self.spread(self.variance(switch)))

    def parts(self, values: Tensor) -> list[Tensor]:
        """The view of `values` that each grouping partitions."""
        return [values] * len(self.groupings)

    def sum(self, values: Tensor) -> Tensor:
        parts = zip(self.groupings, self.parts(values), strict=True)
        return torch.cat([groups.sum(part) for groups, part in parts])

    def members(self) -> Tensor:
        """How many elements each group has, where no grouping spans an axis."""
        return self.sum(torch.ones(self.groupings[0].index.shape))

    def spread(self, values: Tensor) -> list[Tensor]:
        parts = zip(self.groupings, values.split(self.counts), strict=True)
        return [groups.spread(part) for groups, part in parts]

    def update(self, weight: Tensor, curvature: Tensor, temperature: Tensor | float) -> None:
        """One step of the published algorithm, at `H = curvature / temperature`."""
        tempered = self._tempered(curvature, temperature)
        self.omega, self.switch = self._reweight(weight, tempered, self.element_variance())

    def settled(
        self, weight: Tensor, curvature: Tensor, temperature: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Where `omega` and `s` would end if the loss were its quadratic model about `weight`.

        A lone gate's variance then tends to `max(0, weight^2 - temperature / curvature)`.
        """
        tempered = self._tempered(curvature, temperature)
        omega, switch = self.omega, torch.ones_like(self.switch)
        for _ in range(SETTLING_STEPS):
            variance = self.element_variance(switch)
            mean = weight * tempered * updates.posterior_variance(variance, tempered)
            omega, switch = self._reweight(mean, tempered, variance)
        return omega, switch

    @torch.no_grad()
    def shrink(self, weight: Tensor, step: Tensor | float) -> None:
        """A proximal step on the penalty, in place. Unlike a gradient step, it reaches zero."""
        lengths = (step * self.omega).split(self.counts)
        for groups, part, length in zip(self.groupings, self.parts(weight), lengths, strict=True):
            norm = groups.norm(part).clamp_(min=torch.finfo(part.dtype).tiny)
            part *= groups.spread((1 - length / norm).clamp_(min=0))

    def temperatures(self, prices: Tensor) -> Tensor:
        """Every group's temperature, from those of the groups that have a cost."""
        return prices

    def skeleton(self, worst_first: Tensor) -> Tensor:
        """The fewest groups that must stay, preferring the later ones of `worst_first`."""
        return torch.zeros_like(self.alive)

    def attainable(self, worth: Tensor) -> Tensor:
        """Each group's worth, lowered to that of the others that it cannot do without."""
        return worth

    def tidy(self, alive: Tensor) -> Tensor:
        """`alive` without the groups that can no longer have an effect."""
        return alive

    def roundings(self, worst_first: Tensor) -> list[Rounding]:
        """The ways to make a set of groups into a network, the most desirable first."""
        return [torch.clone]

    def alike(self, groups: Tensor, group: Tensor) -> Tensor:
        """Which of `groups` cannot fit a budget that `group` overflows."""
        return groups == group

    def _tempered(self, curvature: Tensor, temperature: Tensor | float) -> Tensor:
        if isinstance(temperature, Tensor):
            temperature = torch.stack(torch.broadcast_tensors(*self.spread(temperature))).amax(0)
        ratio = (curvature / temperature).nan_to_num(0)
        return ratio.clamp(updates.CURVATURE_FLOOR, CEILING)

    def _reweight(
        self, weight: Tensor, curvature: Tensor, variance: Tensor
    ) -> tuple[Tensor, Tensor]:
        omega = self.sum(updates.slope(variance, curvature)).sqrt()
        return omega, (self.sum(weight.square()).sqrt() / omega).clamp_(max=CEILING)


class HardPrior(Prior):
    """The hierarchical prior of a search. Its groups are a topology's arcs, then its edges.

    An operation is off if its own switch is, or its edge's, or those of all the operations that
    enter its source node.
    """

    edge: Tensor
    source: Tensor
    target: Tensor
    is_input: Tensor

    def __init__(self, groups: Groups, topology: Topology) -> None:
        super().__init__(groups)
        self.topology, self.operations = topology, len(topology.arcs)
        edges = {edge: index for index, edge in enumerate(topology.edges)}
        nodes = range(1 + max(max(arc.source, arc.target) for arc in topology.arcs))
        for name, values in {
            "edge": [edges[arc] for arc in topology.arcs],
            "source": [arc.source for arc in topology.arcs],
            "target": [arc.target for arc in topology.arcs],
            "is_input": [node in topology.inputs for node in nodes],
        }.items():
            self.register_buffer(name, torch.tensor(values), persistent=False)

    def variance(self, switch: Tensor | None = None) -> Tensor:
        operations, edges = super().variance(switch).tensor_split([self.operations])
        entering = operations.new_zeros(len(self.is_input)).index_add_(0, self.target, operations)
        entering.masked_fill_(self.is_input, torch.inf)
        ruled = updates.in_series(operations, edges[self.edge], entering[self.source])
        return torch.cat([ruled, edges])

    def temperatures(self, prices: Tensor) -> Tensor:
        """An edge costs what its cheapest operation does, so it goes only if none is worth that."""
        operations, edges = prices.tensor_split([self.operations])
        live = operations.where(self.alive[: self.operations], operations.max())
        edges = edges.scatter_reduce(0, self.edge, live, "amin", include_self=False)
        return torch.cat([operations, edges])

    def skeleton(self, worst_first: Tensor) -> Tensor:
        order = [index for index in worst_first.tolist() if index < self.operations]
        return self._with_edges(self.topology.skeleton(order))

    def attainable(self, worth: Tensor) -> Tensor:
        operations, edges = worth.where(self.alive, 0).tensor_split([self.operations])
        return torch.cat([worth.new_tensor(self.topology.bottlenecks(operations.tolist())), edges])

    def tidy(self, alive: Tensor) -> Tensor:
        arcs = alive[: self.operations].nonzero().flatten().tolist()
        return self._with_edges(self.topology.useful(arcs))

    def _with_edges(self, arcs: set[int]) -> Tensor:
        alive = torch.zeros_like(self.alive)
        alive[list(arcs)] = True
        alive[self.operations + self.edge[list(arcs)]] = True
        return alive
