"""Normalise, gate and sum: the operation that every node of a cell is made of."""

from collections.abc import Callable, Sequence
from itertools import compress

import torch
from torch import Tensor

from bayesnas.kernels.backend import uses_triton
from bayesnas.kernels.branch import Branch, Step
from bayesnas.kernels.dispatch import is_traced, uses_numba


def gated_sum(branches: Sequence[Branch], gates: Tensor | None = None) -> Tensor:
    """`sum over k of gates[:, k] * branches[k]`, on the fastest path that the inputs allow.

    `gates` is `[1, branch]`, or `[batch, branch]` to gate each sample on its own.
    """
    first = branches[0].input
    if is_traced() or first.dtype == torch.float64:
        return plain_gated_sum(branches, gates)
    if uses_triton(first) and first.numel():
        from bayesnas.kernels.cuda.level import is_separable
        from bayesnas.kernels.cuda.node import node_sum

        return node_sum(_convolve(branches, but=is_separable), gates)
    if uses_numba(first):
        from bayesnas.kernels.cpu.fused_sum import fused_sum

        return fused_sum(branches, gates)
    return plain_gated_sum(branches, gates)


def plain_gated_sum(branches: Sequence[Branch], gates: Tensor | None = None) -> Tensor:
    """The definition, in stock operators. Exported networks hold this form."""
    terms = [b.input if b.norm is None else b.norm(b.input) for b in _convolve(branches)]
    if gates is not None:
        terms = [
            term * gates[:, k, None, None, None].to(term.dtype) for k, term in enumerate(terms)
        ]
    return sum(terms[1:], terms[0])


def _convolve(
    branches: Sequence[Branch], but: Callable[[Branch], bool] = lambda branch: False
) -> list[Branch]:
    """Run each branch up to its last norm. Branches from one input share its ReLU."""
    chosen = [branch.convolves and not but(branch) for branch in branches]
    inputs = {id(branch.input): branch.input for branch in compress(branches, chosen)}
    activated = {key: x.relu() for key, x in inputs.items()}
    outputs = []
    for branch, runs in zip(branches, chosen, strict=True):
        if runs:
            x = activated[id(branch.input)]
            for step in branch.steps[:-1]:
                assert step.norm is not None
                x = step.norm(_apply(step, x)).relu_()
            branch = Branch(_apply(branch.steps[-1], x), (Step(branch.steps[-1].norm),))
        outputs.append(branch)
    return outputs


def _apply(step: Step, x: Tensor) -> Tensor:
    assert step.pointwise is not None
    return step.pointwise(x if step.depthwise is None else step.depthwise(x))
