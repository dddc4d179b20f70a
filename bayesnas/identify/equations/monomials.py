"""The products of inputs that every polynomial of a network is a weighted sum of."""

import math
from collections.abc import Sequence
from itertools import combinations_with_replacement

import sympy
import torch
from torch import Tensor

from bayesnas.errors import UserError

MOST_MONOMIALS = 500


class Monomials:
    """In order of degree, the constant first.

    The last `derivatives` of the inputs come from a stencil. A monomial has at most one of them.
    """

    def __init__(self, names: Sequence[str], degree: int, derivatives: int = 0) -> None:
        self.symbols = [sympy.Symbol(name) for name in names]
        plain, degree = len(names) - derivatives, max(degree, 2)
        count = math.comb(plain + degree, degree)
        count += derivatives * math.comb(plain + degree - 1, degree - 1)
        if count > MOST_MONOMIALS:
            raise UserError(
                f"{len(names)} inputs make {count:,} terms up to degree {degree}, and the limit is "
                f"{MOST_MONOMIALS}: name fewer inputs, or lower equations.degree."
            )
        self.factors = [
            factors
            for order in range(degree + 1)
            for factors in combinations_with_replacement(range(len(names)), order)
            if sum(index >= plain for index in factors) <= 1
        ]
        self.degrees = torch.tensor([len(factors) for factors in self.factors])
        self._plain = torch.tensor([max(factors, default=0) < plain for factors in self.factors])

    def __len__(self) -> int:
        return len(self.factors)

    def __call__(self, inputs: Tensor) -> Tensor:
        """From `[inputs, rows]` to the features, `[monomials, rows]`."""
        return torch.stack([inputs[list(factors)].prod(0) for factors in self.factors])

    def between(self, lowest: int, highest: int) -> Tensor:
        """The mask of the monomials of these degrees that an operation may use."""
        return (self.degrees >= lowest) & (self.degrees <= highest) & self._plain

    def symbolic(self, index: int) -> sympy.Expr:
        return sympy.Mul(*(self.symbols[factor] for factor in self.factors[index]))
