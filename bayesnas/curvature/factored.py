"""The `factored` and `exact` estimators: carry factors `v` of the Hessian backwards, by `J^T v`.

A parameter gets the square of each sample's gradient. Autograd would sum those over the batch, so
they are taken at the sites where a weight, or anything computed from weights, meets an activation.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from bayesnas.curvature.stream import Estimator, Totals
from bayesnas.curvature.tape import Tape, evaluate
from bayesnas.operators.curvature.base import Call, Rule, SampleGradients
from bayesnas.task import Batch

# How many elements of per-sample gradients may exist at once.
_GRADIENT_BUDGET = 2**22


@dataclass
class _Family:
    """Parameters that share sites. Their gradients are summed over all sites, then squared."""

    leaves: dict[str, Tensor]
    sites: int = 0
    reached: list[tuple[Tensor, SampleGradients]] = field(default_factory=list)

    def add_squares(self, samples: int, totals: Totals) -> None:
        if not self.reached:
            return
        weights, gradients = zip(*self.reached, strict=True)
        self.reached = []
        leaves = list(self.leaves.values())
        step = max(1, _GRADIENT_BUDGET // max(1, sum(x.numel() for x in (*weights, *leaves))))
        for start in range(0, samples, step):
            chunk: Any = [gradient(slice(start, start + step)) for gradient in gradients]
            if len(weights) > 1 or not weights[0].is_leaf or len(leaves) > 1:
                chunk = torch.autograd.grad(
                    weights,
                    leaves,
                    chunk,
                    retain_graph=True,
                    allow_unused=True,
                    is_grads_batched=True,
                )
            for name, per_sample in zip(self.leaves, chunk, strict=True):
                if per_sample is not None:
                    totals[name] += per_sample.square().sum(0)


class FactoredWalk:
    def __init__(self, tape: Tape, estimator: Estimator) -> None:
        self.tape = tape
        self._estimator = estimator
        # For each node that is computed from parameters and not from the inputs, their names.
        self._sources = {node: {name} for node, name in tape.names.items()}
        self._sites: dict[Node, list[tuple[int, Node]]] = {}
        self.separates_samples = tape.samples == 1 or self._find_sites()
        self._families = self._find_families()

    def _find_sites(self) -> bool:
        """False if there is a site at which the samples cannot be told apart."""
        for node, rule in self.tape.calls.items():
            weights = [source for source in node.all_input_nodes if source in self._sources]
            if not weights:
                continue
            if node not in self.tape.axes:
                self._sources[node] = set().union(*(self._sources[source] for source in weights))
                continue
            site = [(index, x) for index, x in enumerate(_operands(node.args)) if x in weights]
            found = {weight for _, weight in site} == set(weights)
            covered = rule and found and all(index in rule.weights for index, _ in site)
            if not covered or self.tape.axes[node] is None:
                return False
            self._sites[node] = site
        return self.tape.keeps_samples_in_rows

    def _find_families(self) -> dict[str, _Family]:
        families = {name: _Family({name: leaf}) for name, leaf in self.tape.leaves.items()}
        for site in self._sites.values():
            for _, weight in site:
                family, *others = (families[name] for name in sorted(self._sources[weight]))
                for other in others:
                    family.leaves |= other.leaves
                families |= dict.fromkeys(family.leaves, family)
        return families

    def add(self, batch: Batch, totals: Totals) -> None:
        if self.tape.samples == 1:
            self._add_one_sample(batch, totals)
            return
        for family in self._families.values():
            family.sites = 0
        entries: list[Tensor] = []
        outputs = self.tape.run(batch, partial(self._step, entries, totals))
        for _ in self._estimator.backward_passes(outputs, batch, entries):
            # A family is still waiting if the pass never came to one of its sites.
            for family in self._families.values():
                family.add_squares(self.tape.samples, totals)

    def _add_one_sample(self, batch: Batch, totals: Totals) -> None:
        leaves = self.tape.leaves
        outputs = self.tape.run(batch)
        for gradients in self._estimator.backward_passes(outputs, batch, list(leaves.values())):
            for name, gradient in zip(leaves, gradients, strict=True):
                if gradient is not None:
                    totals[name].addcmul_(gradient, gradient)

    def _step(
        self, entries: list[Tensor], totals: Totals, node: Node, rule: Rule, call: Call
    ) -> Any:
        uses = list(self._uses(node, call))
        if not uses:
            return evaluate(rule, call)
        weights = {id(weight) for _, weight, _ in uses}
        result = evaluate(rule, call.mapped(lambda x: x.detach() if id(x) in weights else x))
        if not result.requires_grad:
            entries.append(result.requires_grad_())
        for _, _, family in uses:
            family.sites += 1
        result.register_hook(partial(self._visit, totals, node, rule, rule.remember(call), uses))
        return result

    def _uses(self, node: Node, call: Call) -> Iterator[tuple[int, Tensor, _Family]]:
        for index, source in self._sites.get(node, ()):
            weight = _operands(call.args)[index]
            if isinstance(weight, Tensor) and weight.requires_grad:
                yield index, weight, self._families[min(self._sources[source])]

    def _visit(
        self,
        totals: Totals,
        node: Node,
        rule: Rule,
        call: Call,
        uses: list[tuple[int, Tensor, _Family]],
        v: Tensor,
    ) -> None:
        axis = self.tape.axes[node]
        assert axis is not None and rule.per_sample is not None
        for index, weight, family in uses:
            if rule.summed_squares and family.sites == len(family.leaves) == 1 and weight.is_leaf:
                squares = rule.summed_squares(call, v, index, axis)
                if squares is not None:
                    totals[next(iter(family.leaves))] += squares
                    continue
            family.reached.append((weight, rule.per_sample(call, v, index, axis)))
            if len(family.reached) == family.sites:
                family.add_squares(axis.samples, totals)


def _operands(args: Any) -> Any:
    """The arguments, or the parts of a concatenation."""
    return args[0] if isinstance(args[0], list) else args
