"""Where a unit starts: at the best of many random draws.

The loss has a minimum near every alias of a frequency, and descent finds only the nearest.
"""

import torch
from torch import Tensor

from bayesnas.identify.equations.fitting import EquationFitter
from bayesnas.identify.equations.monomials import Monomials
from bayesnas.identify.equations.networks import units_of
from bayesnas.identify.equations.operations import ARGUMENT, FIRST, KINDS, OPERATIONS, SECOND
from bayesnas.identify.linear_algebra import scaled_cholesky

DRAWS = {"sin": 1536, "exp": 256, "log": 256, "hill": 256}
# The range of an argument's standard deviation over the data.
SPREADS = {"sin": (0.4, 30.0), "exp": (0.2, 8.0)}


class UnitDraws:
    def __init__(
        self, fitter: EquationFitter, monomials: Monomials, generator: torch.Generator
    ) -> None:
        self.fitter, self.monomials, self.generator = fitter, monomials, generator
        self.features = fitter.rows.features
        self.elaborate = 0  # 1 while draws may involve more than one input
        self.spreads = self.features.std(1).clamp(min=1e-100)

    def add(self, network: int, unit: int, name: str) -> None:
        """Give a network the unit that best explains what its other weights cannot."""
        networks, count = self.fitter.networks, DRAWS[name]
        # The best of all draws is often an elaborate imitation of a plain unit.
        self.elaborate = self._choice(0, 1)
        weights = self.features.new_zeros(count, 3, len(self.monomials))
        getattr(self, f"_draw_{name}")(weights)
        operation = OPERATIONS[KINDS[name]]
        used = weights.flatten(0, 1).any(0)
        values, _ = operation.evaluate(*(weights[..., used] @ self.features[used]).unbind(1))
        gains, sizes = self._gains(network, self.fitter.rows.mixed(values))
        best = gains.argmax()
        if not gains[best] > 0:
            return
        start = weights[best]
        free = self._freedom(name, start)
        start[list(operation.linear)] *= sizes[best]
        networks.kinds[network, unit] = KINDS[name]
        units_of(networks.weight)[network, unit] = start
        units_of(networks.free)[network, unit] = free

    def _gains(self, network: int, values: Tensor) -> tuple[Tensor, Tensor]:
        """How far each of `values` would lower the squared error, and with what coefficient."""
        networks, which = self.fitter.networks, slice(network, network + 1)
        (residuals,), jacobian = self.fitter.rows.linearised(
            networks, networks.weight[which], which, networks.free[which]
        )
        (known,) = jacobian.matrix
        (factor,), (scale,) = scaled_cholesky((known @ known.T)[None], known.new_zeros(1, 1))
        basis = torch.linalg.solve_triangular(factor, known * scale[:, None], upper=False)
        residuals -= (basis @ residuals) @ basis
        energy = values.square().sum(1)
        novel = energy - (values @ basis.T).square().sum(1)
        overlap = values @ residuals
        gains = (overlap.square() / novel).where(novel > 1e-11 * energy, 0)
        return gains.nan_to_num(0, 0), overlap / novel

    def _freedom(self, name: str, start: Tensor) -> Tensor:
        """Restarts differ in how many weights they fit beside those that were drawn."""
        between, free = self.monomials.between, start != 0
        if name == "hill":
            free[ARGUMENT] |= between(1, self._choice(0, 1))
            free[FIRST, 0] = free[SECOND, 0] = True
            return free
        pinned = free[ARGUMENT] & between(1, 2)
        free[ARGUMENT] |= between(1, self._choice(0, 0, 1, 1, 2))
        free[FIRST] |= free[SECOND] | between(0, self._choice(0, 1))
        if name == "sin":
            free[SECOND] = free[FIRST]
        if name == "log":  # scaling its argument only adds a constant
            free[ARGUMENT] = (free[ARGUMENT] | between(0, 0)) & ~pinned
        return free

    def _draw_sin(self, weights: Tensor) -> None:
        self._draw_argument(weights[:, ARGUMENT], *SPREADS["sin"])
        self._draw_multiplier(weights[::2, FIRST])
        self._draw_multiplier(weights[1::2, SECOND])

    def _draw_exp(self, weights: Tensor) -> None:
        self._draw_argument(weights[:, ARGUMENT], *SPREADS["exp"])
        self._draw_multiplier(weights[:, FIRST])

    def _draw_log(self, weights: Tensor) -> None:
        """`log(b +- m)`, from just clear of the singularity to far from it."""
        count = len(weights)
        monomial, sign = self._monomial(count, 0.25 * self.elaborate), self._sign(count)
        lowest = (sign[:, None] * self.features[monomial]).amin(1)
        offset = self.spreads[monomial] * self._log_uniform(count, 0.003, 3.0) - lowest
        weights[torch.arange(count), ARGUMENT, monomial] = sign
        weights[:, ARGUMENT, 0] = offset.where((lowest <= 0) | (self._uniform(count) < 0.7), 0)
        self._draw_multiplier(weights[:, FIRST])

    def _draw_hill(self, weights: Tensor) -> None:
        count = len(weights)
        monomial = self._monomial(count, 0.0)
        half = self.features[monomial].abs().mean(1) * self._log_uniform(count, 0.05, 4.0)
        weights[torch.arange(count), ARGUMENT, monomial] = 1 / half.clamp(min=1e-100)
        self._draw_multiplier(weights[:, FIRST])
        weights[:, SECOND, 0] = self._log_uniform(count, 0.8, 6.0) - 1

    def _draw_argument(self, weights: Tensor, least: float, most: float) -> None:
        """One monomial, or a sum or difference of two inputs."""
        count, draw = len(weights), torch.arange(len(weights))
        first, second = self._monomial(count, 0.2 * self.elaborate), self._monomial(count, 0.0)
        size = self._sign(count) * self._log_uniform(count, least, most) / self.spreads[first]
        ratio = self.spreads[first] / self.spreads[second] * self._log_uniform(count, 0.2, 1.0)
        ratio = self._sign(count) * ratio.where(self._uniform(count) < 0.5, 1)
        paired = (self._uniform(count) < 0.4 * self.elaborate) & (
            self.monomials.degrees[first] == 1
        )
        weights[draw, second] = size * ratio * paired
        weights[draw, first] = size

    def _draw_multiplier(self, weights: Tensor) -> None:
        count = len(weights)
        monomial = self._monomial(count, 0.0) * (self._uniform(count) < 0.5 * self.elaborate)
        weights[torch.arange(count), monomial] = 1

    def _monomial(self, count: int, quadratic_share: float) -> Tensor:
        linear, quadratic = (self.monomials.between(n, n).double() for n in (1, 2))
        chances = (1 - quadratic_share) * linear / linear.sum()
        chances += quadratic_share * quadratic / quadratic.sum()
        return chances.multinomial(count, replacement=True, generator=self.generator)

    def _uniform(self, count: int) -> Tensor:
        return torch.rand(count, generator=self.generator, dtype=torch.float64)

    def _log_uniform(self, count: int, least: float, most: float) -> Tensor:
        return least * (most / least) ** self._uniform(count)

    def _sign(self, count: int) -> Tensor:
        return (self._uniform(count) < 0.5).double() * 2 - 1

    def _choice(self, *options: int) -> int:
        return options[int(self._uniform(1) * len(options))]
