"""What the prior is on in a compression: the gates of units, or groups of weights."""

from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor

from bayesnas.bayes.groupings import MATRIX_SPANS, SPANS, WeightPrior
from bayesnas.bayes.priors import Prior
from bayesnas.bayes.units import UnitPrior
from bayesnas.bayes.updates import ZERO_ENTROPY
from bayesnas.compress.gated import GatedModel
from bayesnas.compress.latency_limit import width_multiple
from bayesnas.compress.settings import CompressSettings
from bayesnas.curvature import gate_curvature, hessian_diagonal
from bayesnas.engine.rounds import Calibration
from bayesnas.errors import UserError
from bayesnas.surgery.removal import removal_factors
from bayesnas.surgery.repair import Repair

Cut = Callable[[Tensor, Repair], None]
"""Takes the network down to a mask of units, and everything that follows its shape with it."""


class UnitParts:
    """Every round cuts, so training gets faster as it goes.

    `layers` has the numbers of each layer's groups, for reports.
    """

    def __init__(
        self, gated: GatedModel, calibration: Calibration, cut: Cut, settings: CompressSettings
    ) -> None:
        network = gated.prunable
        if network.locked.all():
            reasons = "; ".join(f"{name}: {why}" for name, why in network.left_whole.items())
            raise UserError(f"Nothing in this model can be cut ({reasons or 'it has no layers'}).")
        self._gated, self._calibration, self._cut, self._settings = (
            gated,
            calibration,
            cut,
            settings,
        )
        groups, multiple = network.groups, width_multiple(network, settings)
        self.prior = UnitPrior([g.units for g in groups], network.legalise, multiple)
        named = defaultdict(list)
        for group in groups:
            named[group.name].append(group.units)
        self.layers = {name: torch.cat(units) for name, units in named.items()}
        self._repair: Repair | None = None

    def values(self) -> Tensor:
        return self._gated.gate.weight

    def shrink(self, prior: Prior, step: Tensor | float) -> None:
        prior.shrink(self.values(), step)

    def curvature(self, cycle: int) -> Tensor:
        """Only the part counts that the repair could not make up for."""
        gated, settings, hardware = self._gated, self._settings, self._calibration.trainer.hardware
        gated.fold()  # the entropy's threshold has a meaning only for gates at 1
        batches = self._calibration.draw(cycle)
        # A confident classifier has curvature only on its few doubtful samples.
        task = gated.prunable.task.softened(settings.softening)

        def measure() -> Tensor:
            gated.active = True
            return gate_curvature(gated, batches, task, settings.curvature)["gate.weight"]

        was_active, gated.active = gated.active, False
        curvature = self._calibration.curvature(cycle, batches, measure)
        gated.active, self._repair = was_active, gated.prunable.repair(batches)
        shares, network = self._repair.novelty(curvature), gated.prunable
        if settings.safeguards:
            means = {
                u: x for u, x in self._repair.moments.branches.items() if not network.locked[u]
            }
            shares *= removal_factors(network.model, network.coupling, means, task, batches)
        hardware.average([shares := shares.to(hardware.device)])
        return curvature * shares.cpu()

    def cut(self, cycle: int) -> None:
        assert self._repair is not None
        self._cut(self.prior.alive, self._repair)
        self._repair = None

    def holding(self) -> Callable[[], None] | None:
        """What follows each step of the fine-tuning."""
        return None


class WeightParts:
    """The published algorithm. Groups are held at zero, and the last round cuts what that idles."""

    def __init__(
        self, gated: GatedModel, calibration: Calibration, cut: Cut, settings: CompressSettings
    ) -> None:
        chosen = settings.prior
        for kind, known in {"conv": SPANS, "linear": MATRIX_SPANS}.items():
            if unknown := set(getattr(chosen, kind) or ()) - known.keys():
                raise UserError(
                    f"prior.{kind} has {min(unknown)}, which is unknown: use {', '.join(known)}."
                )
        self._network, self._calibration = gated.prunable, calibration
        self._cut, self._settings = cut, settings
        weights = self._network.layer_weights()
        groupings = {
            name: own
            for name, weight in weights.items()
            if weight.requires_grad and not settings.keeps(name.removesuffix(".weight"))
            if (own := chosen.conv if weight.dim() > 2 else chosen.linear)
        }
        if not groupings:
            raise UserError("The model has no layer of the type that the prior is set for.")
        self._names, shapes = list(groupings), [weights[name].shape for name in groupings]
        self.prior = WeightPrior(shapes, list(groupings.values()), chosen.threshold or ZERO_ENTROPY)
        names = (name.removesuffix(".weight") for name in groupings)
        self.layers = dict(zip(names, self.prior.groups_of_weights(), strict=True))
        self._found: tuple[object, list[Tensor]] = None, []

    def values(self) -> Tensor:
        return torch.cat([weight.detach().flatten() for weight in self._weights])

    def shrink(self, prior: Prior, step: Tensor | float) -> None:
        values = self.values().to(prior.alive.device)
        prior.shrink(values, torch.where(prior.alive, step, torch.inf))
        parts = values.split([weight.numel() for weight in self._weights])
        for weight, part in zip(self._weights, parts, strict=True):
            weight.detach().copy_(part.view(weight.shape))

    def curvature(self, cycle: int) -> Tensor:
        network, batches = self._network, self._calibration.draw(cycle)

        def measure() -> Tensor:
            method = self._settings.curvature
            found = hessian_diagonal(
                network.model, batches, network.task, method, parameters=self._names
            )
            return torch.cat([found[name].flatten() for name in self._names])

        return self._calibration.curvature(cycle, batches, measure)

    def cut(self, cycle: int) -> None:
        self.shrink(self.prior, 0.0)
        if cycle == self._settings.cycles:
            network = self._network
            keep = network.legalise(network.active(), torch.zeros(len(network.keep)))
            self._cut(keep, network.repair(self._calibration.draw(cycle), refit=False))

    def holding(self) -> Callable[[], None] | None:
        zeros = [weight == 0 for weight in self._weights]

        def hold_zeros() -> None:
            for weight, zero in zip(self._weights, zeros, strict=True):
                weight.detach().masked_fill_(zero, 0)

        return hold_zeros

    @property
    def _weights(self) -> list[Tensor]:
        """Looked up again only after a cut."""
        if self._found[0] is not self._network.model:
            weights = self._network.layer_weights()
            self._found = self._network.model, [weights[n] for n in self._names if n in weights]
        return self._found[1]
