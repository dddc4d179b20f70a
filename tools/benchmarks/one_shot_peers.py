"""Other ways to prune without training, written from their formulas.

They share our groups of units, costs and surgery, since Torch-Pruning cannot cut GPT-2's layers as
they are. Each takes a `Prunable`, calibration batches and `fits`, which says if a mask is within
the budget.
"""

import copy
from bisect import bisect_left
from types import SimpleNamespace

import numpy as np
import torch
from torch import nn

from bayesnas.curvature.gram import Gram
from bayesnas.curvature.kronecker import ENOUGH_ROWS, MOST_ENTRIES, ROWS_A_COLUMN
from bayesnas.modules import named_tensors
from bayesnas.operators.intercept import Intercepting
from bayesnas.operators.products import Product
from bayesnas.surgery.conditioning import input_blocks
from bayesnas.surgery.ordering import Reader, unit_losses
from bayesnas.surgery.repair import Repair

NORM_SAMPLES = 500


def _groups(network):
    found = (g.units[~network.locked[g.units]] for g in network.groups if g.kind != "branch")
    return [units for units in found if len(units)]


def _within(network, worth, groups, fits):
    """The mask without the fewest units of `groups`, taken in the order of their `worth`."""
    units = torch.cat(groups)
    order = units[worth[units].argsort()]

    def mask(count):
        return network.legalise(network.keep.index_fill(0, order[:count], False), worth)

    return mask(bisect_left(range(len(order)), True, key=lambda count: fits(mask(count))))


def _ranks(scores, groups):
    """By these, every group loses the same share."""
    ranks = torch.zeros_like(scores)
    for units in groups:
        ranks[units[scores[units].argsort()]] = (torch.arange(len(units)) + 0.5) / len(units)
    return ranks


def group_scores(network, batches):
    """Torch-Pruning's scores of each unit, over their mean in its group.

    Its Hessian score squares each sample's gradient; this one squares each batch's.
    """
    model, task = copy.deepcopy(network.model).eval().requires_grad_(), network.task
    weights = {name: w for name, w in model.named_parameters() if not name.endswith("bias")}
    sums, squares = ({name: torch.zeros_like(w) for name, w in weights.items()} for _ in range(2))
    for batch in batches:
        loss = task.figures(task.run(model, batch), batch).loss
        for name, gradient in zip(
            weights, torch.autograd.grad(loss, weights.values()), strict=True
        ):
            sums[name] += gradient
            squares[name] += gradient.square()
    formulas = {
        "L2": lambda name, w: w.square(),
        "Taylor": lambda name, w: (w * sums[name]).abs(),
        "Hessian": lambda name, w: w.square() * squares[name],
    }
    found = {kind: torch.zeros(len(network.keep) + 1) for kind in formulas}
    for kind, scores in found.items():
        for name, weight in weights.items():
            owner = model.get_submodule(name.rpartition(".")[0])
            if kind == "Taylor" and isinstance(owner, nn.BatchNorm2d):
                continue  # as in the library
            values = formulas[kind](name, weight.detach())
            for axis, ids in enumerate(network.coupling.state[name]):
                units = torch.from_numpy(network.coupling.units(ids) % len(scores))
                scores.index_add_(0, units, values.movedim(axis, 0).reshape(len(ids), -1).sum(1))
        for units in _groups(network):
            scores[units] /= scores[units].mean()
    return {kind: scores[:-1] for kind, scores in found.items()}


def torch_pruning_variants(network, scores, batches, fits):
    """Each score, with one threshold for all layers or the same share of each."""
    groups = _groups(network)
    for kind, own in scores.items():
        for ranking, worth in {"global": own, "uniform": _ranks(own, groups)}.items():
            smaller = copy.copy(network)
            smaller.cut(_within(network, worth, groups, fits))
            yield f"{kind} {ranking}", _with_fresh_norms(smaller.model, network.task, batches)


@torch.no_grad()
def _with_fresh_norms(model, task, batches):
    norms = [module for module in model.eval().modules() if isinstance(module, nn.BatchNorm2d)]
    for norm in norms:
        norm.train().reset_running_stats()
        norm.momentum = None
    for batch in batches[: NORM_SAMPLES // batches[0].samples] if norms else ():
        task.run(model, batch)
    return model.eval()


class LeastSquares:
    """OSSCAR's problem: keep each layer's outputs, by greedy removal and a refit, with the same
    share of every layer's heads, MLP units or inner channels. As in DVBP, means go into the bias.

    Every layer is fitted on the dense model's inputs, not one after another.
    """

    def __init__(self, network, batches):
        self.network, sites, count = network, network.sites, len(network.keep)
        readers = {
            tuple(units.tolist()): [
                n for n, s in sites.layers.items() if units[0].item() in s.units
            ]
            for units in _groups(network)
        }
        inner = {names[0]: np.array(units) for units, names in readers.items() if len(names) == 1}
        tensors = named_tensors(network.model)
        self.products = {name: Product(sites.layers[name].layer, tensors[name]) for name in inner}
        self.grams = {
            name: Gram(tensors[name], 1, p.channels * p.taps, MOST_ENTRIES, p.taps)
            for name, p in self.products.items()
        }
        self._share = 1 / len(batches)
        with torch.no_grad(), Intercepting({name: tensors[name] for name in inner}, self):
            for batch in batches:
                self._attended = batch.attended
                network.task.run(network.model.eval(), batch)
        means = {name: gram.mean for name, gram in self.grams.items()}
        inputs = {
            name: input_blocks(SimpleNamespace(inputs=self.grams.pop(name)), centred=True)
            for name in inner
        }
        self.repair = Repair(network.coupling, sites, means, inputs, {}, adds_biases=True)
        blocks = [
            Reader(name, block, sites.layers[name].units.repeat(p.taps)[block.span], None, False)
            for name, p in self.products.items()
            for block in inputs[name]
        ]
        weights = {name: p.matrix(tensors[name].detach()).mT for name, p in self.products.items()}
        losses = unit_losses(list(inner.values()), blocks, weights, count)
        self.groups = [torch.from_numpy(units) for units in inner.values()]
        self.worth = _ranks(torch.from_numpy(losses).float(), self.groups)

    def product(self, name, x, run):
        y, product, gram = run(x), self.products[name], self.grams[name]
        rows = torch.arange(product.outputs(y).shape[1])
        if self._attended is not None and self._attended.numel() == len(rows):
            rows = rows[self._attended.flatten()]
        wanted = int(self._share * max(ENOUGH_ROWS, ROWS_A_COLUMN * gram.widest))
        rows = rows[torch.randperm(len(rows))[:wanted]]
        with torch.autocast("cpu", enabled=False):
            gram.add(product.inputs(x, rows), torch.ones(len(rows)))
        return y

    def model(self, fits):
        smaller = copy.copy(self.network)
        smaller.cut(_within(self.network, self.worth, self.groups, fits), self.repair)
        return smaller.model.eval()
