"""The products of inputs that every polynomial of a network is a weighted sum of."""

import copy
import math
from collections.abc import Sequence
from itertools import combinations_with_replacement

import sympy
import torch
from torch import Tensor

from bayesnas.errors import UserError

MOST_MONOMIALS = 500
FAR_FROM_ZERO = 5  # an input's median over the width of its range


class Monomials:
    """In order of degree, the constant first.

    The last `derivatives` of the inputs come from a stencil. A monomial has at most one of them.
    """

    def __init__(self, names: Sequence[str], degree: int, derivatives: int = 0) -> None:
        self.symbols = [sympy.Symbol(name) for name in names]
        self.origins = [0.0] * len(names)  # what is subtracted from each input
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
        inputs = inputs - inputs.new_tensor(self.origins)[:, None]
        return torch.stack([inputs[list(factors)].prod(0) for factors in self.factors])

    def inputs_of(self, features: Tensor) -> Tensor:
        return features[1 : 1 + len(self.symbols)] + features.new_tensor(self.origins)[:, None]

    def centred(self, inputs: Tensor) -> "Monomials | None":
        """The same products about round origins, if any input is far from zero."""
        centred = copy.copy(self)
        centred.origins = [
            _round_origin(values) if plain else 0.0
            for values, plain in zip(inputs, self._plain[1:], strict=False)
        ]
        return centred if any(centred.origins) else None

    def between(self, lowest: int, highest: int) -> Tensor:
        """The mask of the monomials of these degrees that an operation may use."""
        return (self.degrees >= lowest) & (self.degrees <= highest) & self._plain

    def symbolic(self, index: int) -> sympy.Expr:
        origins = [int(x) if x.is_integer() else x for x in self.origins]
        return sympy.Mul(*(self.symbols[n] - origins[n] for n in self.factors[index]))


def _round_origin(values: Tensor) -> float:
    """Zero, or if that is far away, the number with the fewest digits amid `values`."""
    middle, width = float(values.median()), float(values.max() - values.min())
    if abs(middle) <= FAR_FROM_ZERO * width:
        return 0.0
    rounded = (float(f"{middle:.{digits}g}") for digits in range(1, 18))
    return next(origin for origin in rounded if abs(origin - middle) <= width / 4)
