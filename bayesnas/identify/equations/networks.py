"""Many MathONets, or Hill networks, at once.

A network is a layer of polynomials, a layer of operations on those, and a sum of the results
weighted by more polynomials. The paths through identity operations multiply out to one polynomial,
which is stored as such, so that no term has two spellings.
"""

import torch
from torch import Tensor, nn

from bayesnas.identify.equations.operations import ARGUMENT, KINDS, OPERATIONS

UNUSED = -1
LEAST_RANGE = 0.1  # of an argument over the data
Which = Tensor | slice


class MathNets(nn.Module):
    """`weight` is `[networks, polynomials, monomials]`.

    The first polynomial is added to the output as it is. Then come three for each unit, whose
    operation is in `kinds`. Only `free` weights are fitted. The others are zero, or pinned.
    """

    weight: Tensor
    free: Tensor
    kinds: Tensor

    def __init__(self, count: int, units: int, monomials: int) -> None:
        super().__init__()
        shape = (count, 1 + 3 * units, monomials)
        self.register_buffer("weight", torch.zeros(shape, dtype=torch.float64))
        self.register_buffer("free", torch.zeros(shape, dtype=torch.bool))
        self.register_buffer("kinds", torch.full((count, units), UNUSED))

    def __len__(self) -> int:
        return len(self.weight)

    def forward(self, features: Tensor) -> Tensor:
        """From `[monomials, rows]` to `[networks, rows]`."""
        return self.evaluate(self.weight, slice(None), features)[0]

    def evaluate(self, weight: Tensor, which: Which, features: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs of the networks `which` at `weight`, and their slopes in each polynomial."""
        used = weight.flatten(0, 1).any(0)
        values = weight[..., used] @ features[used]
        outputs, slopes = values[:, 0].clone(), torch.zeros_like(values)
        slopes[:, 0] = 1
        kinds = self.kinds[which]
        for kind in set(kinds.flatten().tolist()) - {UNUSED}:
            network, unit = (kinds == kind).nonzero(as_tuple=True)
            value, parts = OPERATIONS[kind].evaluate(*units_of(values)[network, unit].unbind(1))
            outputs.index_add_(0, network, value)
            units_of(slopes)[network, unit] = torch.stack(parts, 1)
        return outputs, slopes

    def linear(self) -> Tensor:
        """`[networks, polynomials, 1]`: the weights that the output is linear in."""
        linear = torch.zeros_like(self.free[..., :1])
        linear[:, 0] = True
        for kind, operation in enumerate(OPERATIONS):
            for part in operation.linear:
                units_of(linear)[:, :, part] |= (self.kinds == kind)[..., None]
        return linear

    def keep(self, alive: Tensor) -> None:
        """Prune the other weights, and every unit that then has no effect."""
        self.weight[self.free & ~alive] = 0
        self.free &= alive
        self.drop(~units_of(self.free & self.linear()).flatten(2).any(2))

    def drop(self, units: Tensor) -> None:
        self.kinds[units] = UNUSED
        units_of(self.weight)[units], units_of(self.free)[units] = 0, False

    def inherit(self, parents: list["MathNets"]) -> None:
        """Make the first networks copies of `parents`, which are batches of one."""
        for index, parent in enumerate(parents):
            for name, value in parent.named_buffers():
                self.get_buffer(name)[index] = value[0]

    def imitating(self, features: Tensor) -> Tensor:
        """Which networks have a unit that sees so little of its operation as to be a polynomial."""
        arguments = units_of(self.weight)[:, :, ARGUMENT] @ features
        ranges = arguments.amax(2) - arguments.amin(2)
        ranges = ranges.where(self.kinds != KINDS["log"], ranges / arguments.amax(2))
        return ((ranges < LEAST_RANGE) & (self.kinds != UNUSED)).any(1)

    def sizes(self) -> Tensor:
        """Each network's weights and units."""
        return self.free.sum((1, 2)) + (self.kinds != UNUSED).sum(1)

    def copy_of(self, which: list[int]) -> "MathNets":
        copy = MathNets(len(which), self.kinds.shape[1], self.weight.shape[2])
        copy.load_state_dict({name: value[which] for name, value in self.state_dict().items()})
        return copy


def units_of(polynomials: Tensor) -> Tensor:
    """The view `[networks, units, 3, ...]` of `[networks, polynomials, ...]`."""
    return polynomials[:, 1:].unflatten(1, (polynomials.shape[1] // 3, 3))


class Jacobian:
    """The outputs' derivatives in the weights of `mask`, packed to `[networks, weights, rows]`.

    A network with fewer weights than the others has rows of zeros.
    """

    def __init__(self, slopes: Tensor, features: Tensor, mask: Tensor) -> None:
        flat, self._shape = mask.flatten(1), mask.shape
        width = max(1, int(flat.sum(1).max()))
        self._index = flat.argsort(dim=1, descending=True, stable=True)[:, :width]
        self._real = flat.gather(1, self._index)
        network = torch.arange(len(mask))[:, None]
        self.matrix = slopes[network, self._index // len(features)]
        self.matrix *= features[self._index % len(features)]
        self.matrix[~self._real] = 0

    def gauss_newton(self) -> Tensor:
        """The curvature of half the mean squared error."""
        return self.matrix @ self.matrix.mT / self.matrix.shape[2]

    def pack(self, values: Tensor) -> Tensor:
        return values.flatten(1).gather(1, self._index).where(self._real, 0)

    def unpack(self, packed: Tensor) -> Tensor:
        values = packed.new_zeros(self._shape).flatten(1)
        return values.scatter_(1, self._index, packed.where(self._real, 0)).view(self._shape)
