"""What the prior is on in a compression: the gates of units, or groups of weights."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn

from bayesnas.bayes.groupings import MATRIX_SPANS, SPANS, WeightPrior
from bayesnas.bayes.priors import Prior
from bayesnas.bayes.units import UnitPrior
from bayesnas.bayes.updates import ZERO_ENTROPY
from bayesnas.compress.curve import Curve
from bayesnas.compress.gated import GatedModel
from bayesnas.compress.latency_limit import width_multiple
from bayesnas.compress.settings import CompressSettings
from bayesnas.compress.snapshots import Snapshots
from bayesnas.curvature import hessian_diagonal
from bayesnas.curvature.kronecker import MOST_ENTRIES
from bayesnas.curvature.stream import Estimator
from bayesnas.engine.rounds import FEW_SAMPLES, Calibration
from bayesnas.errors import UserError
from bayesnas.surgery.repair import Repair
from bayesnas.surgery.survey import Surveyor
from bayesnas.task import Task
from bayesnas.task.likelihoods import Categorical

# Training mends what a rougher repair leaves, and there are more cycles to pay for.
ENTRIES_WITH_TRAINING = 2**24
# Enough steps also make up for a rougher order, and for the repair that a branch's trial lacks.
STEPS_TO_MEND, ROUGH_ROUND_SHARE, BRANCH_SHARE = 200, 1 / 4, 0.35

Cut = Callable[[Tensor, Repair], None]
"""Takes the network down to a mask of units, and everything that follows its shape with it."""


class UnitParts:
    """Every round cuts, so training gets faster as it goes.

    `layers` has the numbers of each layer's groups, for reports.
    """

    def __init__(
        self,
        gated: GatedModel,
        calibration: Calibration,
        cut: Cut,
        settings: CompressSettings,
        snapshots: Snapshots,
        place: Callable[[nn.Module], None],
    ) -> None:
        network = gated.prunable
        if network.locked.all():
            reasons = "; ".join(f"{name}: {why}" for name, why in network.left_whole.items())
            raise UserError(f"Nothing in this model can be cut ({reasons or 'it has no layers'}).")
        self._gated, self._calibration, self._cut = gated, calibration, cut
        self._settings, self._snapshots, self._place = settings, snapshots, place
        groups, multiple = network.groups, width_multiple(network, settings)
        self.prior = UnitPrior([g.units for g in groups], network.legalise, multiple)
        named = defaultdict(list)
        for group in groups:
            named[group.name].append(group.units)
        self.layers = {name: torch.cat(units) for name, units in named.items()}
        self._curve: Curve | None = None
        self.before_first_cut: Callable[[Curve], None] = lambda curve: None

    def values(self) -> Tensor:
        return self._gated.gate.weight

    def shrink(self, prior: Prior, step: Tensor | float) -> None:
        prior.shrink(self.values(), step)

    def curvature(self, cycle: int) -> Tensor:
        """Only the part counts that the repair could not make up for."""
        self._curve = self.measure(cycle)
        return self._curve.survey.importance

    def measure(self, cycle: int) -> Curve:
        gated, settings, calibration = self._gated, self._settings, self._calibration
        network, trainer = gated.prunable, calibration.trainer
        gated.fold()  # the entropy's threshold has a meaning only for gates at 1
        few = calibration.few(cycle)
        was_active, gated.active = gated.active, False
        calibration.refresh_norms(few)  # the curvature takes them as fixed maps
        gated.active = was_active
        method = "exact" if settings.curvature == "exact" else "factored"
        estimator = Estimator(method, _for_curvature(network.task, settings.softening), None)
        entries = ENTRIES_WITH_TRAINING if settings.epochs else MOST_ENTRIES
        surveyor = Surveyor(estimator, entries, trainer.hardware.average, trainer.hardware.ranks)
        if (settings.epochs or 0) * len(trainer.batches) >= STEPS_TO_MEND:
            surveyor = replace(surveyor, branch_share=BRANCH_SHARE, round_share=ROUGH_ROUND_SHARE)
        samples = min(
            calibration.samples // trainer.hardware.ranks,
            len(trainer.batches) * network.example.samples,
        )
        batches = few if calibration.samples <= FEW_SAMPLES else calibration.stream(cycle)
        with trainer.stage.context:
            survey = surveyor(network, batches, max(samples, 1), few)
        return Curve(network, survey, self.prior, settings, self._place)

    def cut(self, cycle: int) -> None:
        curve, self._curve = self._curve, None
        assert curve is not None
        if cycle == 1:
            self.before_first_cut(curve)
        last = cycle == self._settings.cycles
        self._snapshots.take_from(curve, 0 if last else curve.network.share(self.prior.alive))
        self._cut(self.prior.alive, curve.survey.repair)

    def holding(self) -> Callable[[], None] | None:
        """What follows each step of the fine-tuning."""
        return None


def _for_curvature(task: Task, softening: float) -> Task:
    """A confident classifier has curvature only on its few doubtful samples. A language model
    is in doubt at most tokens, and softening would spread that over its whole vocabulary.
    """
    predicts_tokens = isinstance(task.likelihood, Categorical) and task.likelihood.shifted
    return task if predicts_tokens else task.softened(softening)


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
            self._cut(keep, network.mean_repair(self._calibration.draw(cycle)))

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
