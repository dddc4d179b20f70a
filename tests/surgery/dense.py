"""A layer's posterior from whole Jacobians and plain solves in float64, as an oracle.

It is for one batch, and for outputs that are the means of unit Gaussians.
"""

import copy

import torch
from torch import nn

from bayesnas.surgery.conditioning import MOST_LEVERAGE, OUTPUT_RIDGE, QUIET, RIDGE, RIDGE_A_COLUMN


class DenseLayer:
    """Matrices have the groups on axis 0. `widest` parts the factors into blocks."""

    def __init__(self, model, name, inputs, centred=True, widest=10_000):
        self.module = module = model.get_submodule(name)
        self.convolves, self.groups = module.weight.dim() > 2, getattr(module, "groups", 1)
        self.weight, self.centred = self.matrix(module.weight.detach()), centred
        self.taps = module.weight[0, 0].numel()
        read, written, outputs = _traced(model, module, inputs)
        patches = torch.cat([self._patches(x.detach()) for x in read], 1)
        values = torch.cat([self._rows(x.detach()) for x in read], 1)
        values = values - centred * values.mean((0, 1))

        self.outputs, weights, gates = 0, [], []
        for output in outputs.flatten(1).sum(0):
            back = torch.autograd.grad(output, [*read, *written], retain_graph=True)
            at_x, at_y = back[: len(read)], back[len(read) :]
            at_x, at_y = (torch.cat([self._rows(x) for x in part], 1) for part in (at_x, at_y))
            self.outputs += torch.einsum("spgi,spgj->gij", at_y, at_y) / len(inputs)
            effect = at_y.flatten(2).norm(dim=2).flatten()
            weight = effect if self.convolves else (effect > 0).double()
            weights.append(weight / weight[weight > 0].mean())
            gates.append((values * at_x).sum((1, 2)))
        self.gates = torch.stack(gates)
        """`[outputs, samples, channels]`: the slope in a gate on each channel."""

        weights, patches = torch.stack(weights), patches.flatten(0, 1)
        self.rows, share = weights.sum() ** 2 / weights.square().sum(), weights.sum(0)
        self.mean = torch.einsum("r,rgi->gi", share / share.sum(), patches)
        patches = patches - centred * self.mean
        self.inputs = torch.einsum("r,rgi,rgj->gij", share / share.sum(), patches, patches)
        self._widest = widest
        self._a = _blockwise(self._with_prior, self.inputs, self.mean, widest)
        self._g = _blockwise(lambda g, _: _shrunk(g, OUTPUT_RIDGE, 0), self.outputs, None, widest)

    def matrix(self, weight):
        weight = weight.transpose(0, 1) if getattr(self.module, "transposed", False) else weight
        return weight.flatten(1).unflatten(0, (self.groups, -1))

    def repaired(self, lost):
        """The weight, and what the bias gains, when the `lost` channels go."""
        lost = lost.repeat_interleave(self.taps)
        rows, weight = self._a[:, ~lost], self.weight * ~lost
        slopes = torch.linalg.solve(rows[..., ~lost], rows[..., lost])
        weight[..., ~lost] += self.weight[..., lost] @ slopes.mT
        return weight, self.centred * ((self.weight - weight) @ self.mean[..., None]).flatten()

    def loss(self, lost, repair=True):
        """Twice what it adds, for each block of inputs."""
        kept = ~lost.repeat_interleave(self.taps)
        change = self.weight - (self.repaired(lost)[0] if repair else self.weight * kept)
        columns = torch.einsum("gop,gpi,gij,goj->i", self._g, change, self._a, change)
        return torch.stack([part.sum() for part in columns.split(self._widest)])

    def optimism(self, lost):
        """For each block: how much worse a refit on the other channels does on new samples."""
        found, kept = [], ~lost.repeat_interleave(self.taps)
        for own in torch.arange(len(kept)).split(self._widest):
            block, ridge = self._a[:, own][..., own], self._ridge(len(own))
            inflation = block.inverse().diagonal(0, 1, 2) * block.diagonal(0, 1, 2)
            freedom = (1 - ridge / (1 + ridge) * inflation.mean()).clamp(min=0) * kept[own].sum()
            found.append((1 - (freedom / self.rows).clamp(max=MOST_LEVERAGE)) ** -2)
        return torch.stack(found)

    def _ridge(self, columns):
        return RIDGE + RIDGE_A_COLUMN * columns / self.rows

    def _with_prior(self, block, mean):
        usual = block.diagonal(0, 1, 2).median(1, keepdim=True).values
        return _shrunk(block, self._ridge(block.shape[1]), QUIET * usual + (1e-5 * mean) ** 2)

    def _rows(self, x):
        """`[samples, positions, groups, channels]`."""
        x = x.movedim(1, -1) if self.convolves else x
        return x.reshape(len(x), -1, self.groups, x.shape[-1] // self.groups)

    def _patches(self, x):
        """A column of the patches is the layer's output when only that column's weights are 1."""
        probe, columns = copy.deepcopy(self.module).requires_grad_(False), []
        probe.bias = None
        numbers = torch.arange(probe.weight.numel()).view(probe.weight.shape)
        for column in self.matrix(numbers).unbind(2):
            probe.weight.copy_(torch.isin(numbers, column))
            columns.append(self._rows(probe(x))[..., 0])
        return torch.stack(columns, -1)


def _traced(model: nn.Module, module: nn.Module, inputs):
    read, written = [], []

    def before(_, args):
        read.append(args[0].clone().requires_grad_())
        return read[-1]

    def after(_, args, result):
        written.append(result)
        return result.clone()

    with module.register_forward_pre_hook(before), module.register_forward_hook(after):
        return read, written, model(inputs.clone())


def _shrunk(block, ridge, floor):
    variance = block.diagonal(0, 1, 2)
    trust = (variance / (variance * (1 + ridge) + floor)).sqrt()
    shrunk = block * trust[:, None] * trust[..., None]
    return shrunk.diagonal_scatter(variance, 0, 1, 2)


def _blockwise(change, matrix, mean, widest):
    result = torch.zeros_like(matrix)
    for start in range(0, matrix.shape[1], widest):
        span = slice(start, start + widest)
        result[:, span, span] = change(
            matrix[:, span, span], mean if mean is None else mean[:, span]
        )
    return result
