"""What the Bayesian cycle acts on in a compression: the gates of units, or groups of weights."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from bayesnas.bayes.budget import Limit
from bayesnas.bayes.groupings import MATRIX_SPANS, SPANS, WeightPrior
from bayesnas.bayes.priors import Prior
from bayesnas.bayes.units import UnitPrior
from bayesnas.bayes.updates import ZERO_ENTROPY
from bayesnas.compress.settings import CompressSettings
from bayesnas.compress.snapshots import Snapshots
from bayesnas.compress.subject import Subject
from bayesnas.curvature import hessian_diagonal
from bayesnas.engine.cycle import Cycle, Sample
from bayesnas.engine.observer import State
from bayesnas.engine.trainer import Trainer, within
from bayesnas.errors import UserError

MOST_VALUES = 2**22  # in the batch that a cut is fitted on


class CuttingCycle(Cycle):
    """`layers` has the numbers of each layer's groups, for reports."""

    subject: Subject
    settings: CompressSettings
    layers: dict[str, Tensor]

    def __init__(
        self,
        trainer: Trainer,
        subject: Subject,
        prior: Prior,
        limits: Sequence[Limit],
        settings: CompressSettings,
    ) -> None:
        super().__init__(trainer, subject, prior, limits, settings)
        self.snapshots = trainer.saved["sizes"] = Snapshots(subject.network, settings.sizes)

    def reshape(self, state: State) -> None:
        self.snapshots.reshape(within(state, "sizes"))
        self.subject.restore(within(state, "model"))
        self.trainer.hardware.place(self.subject)

    def finetune(self, until: int) -> None:
        self.trainer.train(until)

    def cut(self, keep: Tensor, batches: Sample, *, refit: bool) -> None:
        momenta = within(self.trainer.momenta(), "gated.network")
        cut = self.subject.cut(keep, _joined(batches), refit=refit)
        # Each rank has fitted the cut on its own samples; all take the first one's.
        self.trainer.hardware.place(self.subject)
        self.snapshots.take(self.subject.network)
        left = momenta.keys() & cut.kept.keys()
        self.trainer.bind({f"gated.network.{name}": cut.kept[name](momenta[name]) for name in left})


class UnitCycle(CuttingCycle):
    """Meets a budget. Every cycle cuts, so training gets faster as it goes."""

    def __init__(
        self,
        trainer: Trainer,
        subject: Subject,
        limits: Sequence[Limit],
        settings: CompressSettings,
    ) -> None:
        groups = subject.network.groups
        if not groups:
            reasons = "; ".join(
                f"{name}: {why}" for name, why in subject.network.left_whole.items()
            )
            raise UserError(f"Nothing in this model can be cut ({reasons or 'it has no layers'}).")
        prior = UnitPrior([g.units for g in groups], subject.network.legalise, settings.multiple)
        super().__init__(trainer, subject, prior, limits, settings)
        if settings.loss == "cross_entropy":
            # A confident classifier has curvature only on its few doubtful samples.
            self.measured = nn.Sequential(subject, _Divide(settings.softening))
        named = defaultdict(list)
        for group in groups:
            named[group.name].append(group.units)
        self.layers = {name: torch.cat(units) for name, units in named.items()}

    def irreplaceable(self, curvature: Tensor, batches: Sample) -> Tensor:
        hardware = self.trainer.hardware
        shares = self.subject.network.novelty(_joined(batches), curvature).to(hardware.device)
        hardware.average([shares])
        return curvature * shares.cpu()

    def remove(self, batches: Sample) -> None:
        self.cut(self.prior.alive, batches, refit=True)


class WeightCycle(CuttingCycle):
    """The published algorithm. Groups are held at zero, and the last cycle cuts what that idles."""

    prior: WeightPrior

    def __init__(self, trainer: Trainer, subject: Subject, settings: CompressSettings) -> None:
        chosen = settings.prior
        for kind, known in {"conv": SPANS, "linear": MATRIX_SPANS}.items():
            if unknown := set(getattr(chosen, kind) or ()) - known.keys():
                raise UserError(
                    f"prior.{kind} has {min(unknown)}, which is unknown: use {', '.join(known)}."
                )
        weights = subject.network.layer_weights()
        self._groupings = {
            name: groupings
            for name, weight in weights.items()
            if (groupings := chosen.conv if weight.dim() > 2 else chosen.linear)
        }
        if not self._groupings:
            raise UserError("The model has no layer of the type that the prior is set for.")
        self._weights = [weights[name] for name in self._groupings]
        shapes, by_weight = [w.shape for w in self._weights], list(self._groupings.values())
        prior = WeightPrior(shapes, by_weight, chosen.threshold or ZERO_ENTROPY)
        super().__init__(trainer, subject, prior, [], settings)
        names = (name.removesuffix(".weight") for name in self._groupings)
        self.layers = dict(zip(names, prior.groups_of_weights(), strict=True))

    def values(self) -> Tensor:
        return torch.cat([weight.detach().flatten() for weight in self._weights])

    def curvature(self, batches: Sample) -> Tensor:
        model, settings = self.subject.network.model, self.settings
        diagonals = hessian_diagonal(
            model, batches, settings.loss, settings.curvature, parameters=self._groupings
        )
        return torch.cat([diagonals[name].flatten() for name in self._groupings])

    def shrink(self, prior: Prior) -> None:
        self._shrink_by(prior, self.penalty_step(self.settings.lr))

    def remove(self, batches: Sample) -> None:
        self._shrink_by(self.prior, 0.0)
        if self.done + 1 == self.settings.cycles:
            network = self.subject.network
            keep = network.legalise(network.active(), torch.zeros(len(network.keep)))
            self.cut(keep, batches, refit=False)

    def reshape(self, state: State) -> None:
        super().reshape(state)
        self._find_weights()

    def finetune(self, until: int) -> None:
        self._find_weights()
        zeros = [weight == 0 for weight in self._weights]

        def hold_zeros() -> None:
            for weight, zero in zip(self._weights, zeros, strict=True):
                weight.detach().masked_fill_(zero, 0)

        self.trainer.train(until, hold_zeros)

    def _find_weights(self) -> None:
        weights = self.subject.network.layer_weights()
        self._weights = [weights[name] for name in self._groupings if name in weights]

    def _shrink_by(self, prior: Prior, step: float) -> None:
        values = self.values().to(prior.alive.device)
        prior.shrink(values, torch.where(prior.alive, step, torch.inf))
        parts = values.split([weight.numel() for weight in self._weights])
        for weight, part in zip(self._weights, parts, strict=True):
            weight.detach().copy_(part.view(weight.shape))


class _Divide(nn.Module):
    def __init__(self, divisor: float) -> None:
        super().__init__()
        self.divisor = divisor

    def forward(self, x: Tensor) -> Tensor:
        return x / self.divisor


def _joined(batches: Sample) -> Tensor:
    """The first batch's inputs, and others of their shape up to `MOST_VALUES`."""
    first = batches[0][0]
    alike = [inputs for inputs, _ in batches if inputs.shape[1:] == first.shape[1:]]
    return torch.cat(alike[: max(1, MOST_VALUES // first.numel())])
