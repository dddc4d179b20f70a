"""What a curvature rule is, and the parts that many rules share."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from bayesnas.operators.samples import SampleAxis


@dataclass(frozen=True)
class Call:
    """One use of an operator, with every positional argument given."""

    operator: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any] = field(default_factory=dict)
    # The first operand comes from a ReLU that leaves its mask to this call.
    masked: bool = False

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "Call":
        """The same call with each tensor among its arguments changed."""
        args = map_aggregate(self.args, lambda x: change(x) if isinstance(x, Tensor) else x)
        return replace(self, args=args)

    def pull_back(self, index: int, *seeds: Tensor, at: Tensor | None = None) -> list[Tensor]:
        """`J^T seed` for each seed, `J` being the Jacobian in one operand, or in `at` for it."""
        operand = (self.args[index] if at is None else at).detach().requires_grad_()
        with torch.enable_grad():
            args = [operand if place == index else arg for place, arg in enumerate(self.args)]
            result = self.operator(*args, **self.kwargs)
        return [torch.autograd.grad(result, operand, seed, retain_graph=True)[0] for seed in seeds]


# The gradients of a range of samples, stacked. A function, as all of them at once may be too many.
SampleGradients = Callable[[slice], Tensor]


@dataclass(frozen=True)
class Rule:
    """How curvature crosses one operator. `index` is an operand's place among the arguments.

    squared: `(call, h, index)` to `(J * J)^T h`. None where `J` holds only 0 and 1, so that
        autograd's own backward step is the rule.
    per_sample: `(call, v, index, axis)` to each sample's `J^T v`, for the operands in `weights`.
        A weight used in any other way costs one pass through the network per sample.
    summed_squares: the sum over samples of the square of `per_sample`, where there is a shortcut.
    run: computes the operator's result in place of the operator.
    """

    squared: Callable[[Call, Tensor, int], Tensor] | None = None
    per_sample: Callable[[Call, Tensor, int, SampleAxis], SampleGradients] | None = None
    weights: Container[int] = ()
    summed_squares: Callable[[Call, Tensor, int, SampleAxis], Tensor | None] | None = None
    run: Callable[[Call], Any] | None = None
    reads_operands: bool = True
    takes_mask: bool = False

    def remember(self, call: Call) -> Call:
        """What the backward step needs of `call`: its operands, or else only their shapes."""
        if self.reads_operands:
            return call.mapped(Tensor.detach)
        return call.mapped(lambda operand: torch.empty(operand.shape, device="meta"))


def sum_per_sample(terms: Tensor, shape: Sequence[int], axis: SampleAxis) -> SampleGradients:
    """Undo the broadcast of an operand of `shape` to `terms`, keeping the samples apart."""
    padded = [1] * (terms.ndim - len(shape)) + list(shape)
    if padded[axis.dim] == 1:
        padded.insert(axis.dim, 1)
        sums = axis.first(terms).sum_to_size(axis.samples, *padded)
        return sums.reshape(axis.samples, *shape).__getitem__

    # The operand was expanded over the batch, like a class token: each sample sees its own part.
    total = terms.sum_to_size(padded)
    owner = torch.arange(padded[axis.dim], device=terms.device) // axis.inner % axis.samples
    owns = owner == torch.arange(axis.samples, device=terms.device)[:, None]
    owns = owns.view(axis.samples, *[1] * axis.dim, -1, *[1] * (terms.ndim - axis.dim - 1))
    return lambda samples: (total * owns[samples]).reshape(-1, *shape)
