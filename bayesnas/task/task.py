"""The one place that unpacks a batch, and that knows what its loss is."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bayesnas.devices import sent
from bayesnas.errors import UserError, first_line
from bayesnas.modules import evaluating, evaluating_layers
from bayesnas.task.batch import Batch
from bayesnas.task.chance import Chance
from bayesnas.task.forms import Form
from bayesnas.task.likelihoods import IGNORED, VOID, Categorical, Likelihood
from bayesnas.task.outputs import main_output, own_loss, positions


class Figures(NamedTuple):
    """A batch's means, and the number of labels or samples that they are over."""

    loss: Tensor
    accuracy: Tensor | None
    support: Tensor | int


@dataclass(frozen=True)
class OwnLoss:
    """How a model that computes its own loss gets the targets."""

    keyword: str
    only_in_training: bool = False  # as in torchvision's detectors
    always_needed: bool = False  # as in T5, which makes its decoder's inputs from them


def _pair(raw: Any) -> Batch:
    return Batch((raw[0],), {}, raw[1])


@dataclass(frozen=True)
class Task:
    """The loss is the `criterion`'s or the model's `own` if there is one, else the likelihood's.

    Without a `likelihood` there is no distillation, and curvature comes from the loss's gradients.
    By default it classifies `(inputs, labels)`.
    """

    form: Form = _pair
    likelihood: Likelihood | None = Categorical()
    pick: Callable[[Any, Batch], Tensor] = main_output
    criterion: Callable[[Any, Any], Tensor] | None = None
    own: OwnLoss | None = None
    labelled: bool = True
    classes: int | None = None  # if set, other labels are refused
    padded_labels: bool = False  # whether the attention mask is that of the labels too
    contiguous: bool = False  # for a model that cannot `view` channels-last inputs

    def load(self, raw: Any, device: torch.device | None = None) -> Batch:
        try:
            batch = raw if isinstance(raw, Batch) else self.form(raw)
        except (TypeError, LookupError, ValueError, AttributeError) as error:
            raise UserError(f"A batch is unlike the first one: {first_line(error)}") from error
        # On a GPU, reading the labels would make it wait.
        if self.classes and isinstance(batch.targets, Tensor) and batch.targets.is_cpu:
            _check_labels(batch.targets, self.classes)
        if device is not None:
            batch = batch.map(lambda tensor: _placed(tensor, device))
        if self.contiguous:
            batch = batch.map(Tensor.contiguous)
        if self.padded_labels and (attended := batch.attended) is not None:
            if isinstance(self.likelihood, Categorical) and self.likelihood.shifted:
                # After padding on the left, it is the padding that predicts the first token.
                attended = attended & torch.cat([attended[:, :1], attended[:, :-1]], 1)
            batch = replace(batch, targets=batch.targets.long().masked_fill(~attended, IGNORED))
        return batch

    def for_loss(self, batch: Batch) -> Batch:
        """The call that the loss is computed from."""
        if self.own is None:
            return batch
        return replace(batch, kwargs=batch.kwargs | {self.own.keyword: batch.targets})

    def for_inference(self, batch: Batch) -> Batch:
        """The call of a deployed model, whose MACs and latency count."""
        return self.for_loss(batch) if self.own and self.own.always_needed else batch

    def run(self, model: nn.Module, batch: Batch) -> Any:
        return self.for_loss(batch).run(model)

    def steady(self, model: nn.Module) -> AbstractContextManager[None]:
        """The modes in which the loss is measured: eval, as far as the model then gives one."""
        in_training = self.own is not None and self.own.only_in_training
        return evaluating_layers(model) if in_training else evaluating(model)

    def predictions(self, outputs: Any, batch: Batch) -> Tensor:
        """What the likelihood is of, in float32 at least."""
        values = self.pick(outputs, batch)
        return values.to(torch.promote_types(values.dtype, torch.float32))

    def counted(self, values: Tensor, batch: Batch) -> Tensor | None:
        """Where `values` are neither padding nor of an ignored label; None for everywhere."""
        return self._aligned(values, batch)[1]

    def figures(self, outputs: Any, batch: Batch) -> Figures:
        accuracy, count, loss = None, batch.samples, None
        if self.likelihood is not None:
            values = self.predictions(outputs, batch)
            targets, counted = self._aligned(values, batch)
            count = count if counted is None else counted.sum()  # type: ignore[assignment]
            if (right := self.likelihood.right(values.detach(), targets)) is not None:
                accuracy = _mean(right.to(values.dtype), counted)
            if self.criterion is None and self.own is None:
                return Figures(
                    _mean(self.likelihood.losses(values, targets), counted), accuracy, count
                )
        loss = self.criterion(outputs, batch.targets) if self.criterion else own_loss(outputs)
        assert loss is not None
        # A mean over no labels is NaN.
        loss = loss.where(count > 0, 0) if isinstance(count, Tensor) else loss
        return Figures(loss.to(torch.promote_types(loss.dtype, torch.float32)), accuracy, count)

    def imitation(self, values: Tensor, taught: Tensor, batch: Batch) -> Tensor:
        """How far the `predictions` are from a teacher's."""
        assert self.likelihood is not None
        return _mean(self.likelihood.imitation(values, taught), self.counted(values, batch))

    @torch.no_grad()
    def taught(self, teacher: nn.Module, batch: Batch) -> Tensor:
        return self.predictions(self.for_inference(batch).cloned().run(teacher), batch)

    def tally(self, outputs: Any, batch: Batch) -> Tensor:
        assert self.likelihood is not None
        values = self.predictions(outputs, batch)
        return self.likelihood.tally(values, *self._aligned(values, batch))

    def chance(self, tally: Tensor) -> Chance | None:
        """From the sum of the batches' `tally`. Without labels, only the variance has a meaning."""
        found = self.likelihood.chance(tally) if self.likelihood else None
        return found if self.labelled or not found else Chance(None, True, found.variance)

    def imitating(self, student: nn.Module, teacher: nn.Module, batch: Batch) -> Figures:
        """The loss of a batch without labels."""
        taught = self.taught(teacher, batch)
        values = self.predictions(self.run(student, batch), batch)
        return Figures(self.imitation(values, taught, batch), None, batch.samples)

    def smoothed(self, smoothing: float) -> "Task":
        """With label smoothing, if the labels are classes."""
        if not isinstance(self.likelihood, Categorical):
            return self
        return replace(self, likelihood=replace(self.likelihood, smoothing=smoothing))

    def softened(self, softening: float) -> "Task":
        return replace(self, likelihood=self.likelihood and self.likelihood.softened(softening))

    def unpadded(self, batch: Batch) -> Tensor | None:
        """`[samples, positions]`: the tokens that statistics may be taken from."""
        if (attended := batch.attended) is not None:
            return attended
        labels = self._labels(batch)
        return labels != IGNORED if labels is not None and labels.dim() == 2 else None

    def without_ignored(self, batch: Batch) -> Batch:
        """The samples that have a label that counts."""
        if (labels := self._labels(batch)) is None:
            return batch
        ignored = labels == IGNORED
        if self.classes and self.classes <= VOID:
            ignored |= labels == VOID
        counts = ~ignored.reshape(len(labels), -1).all(1)
        return batch if counts.all() else batch.take(counts.nonzero()[:, 0].tolist())

    def _labels(self, batch: Batch) -> Tensor | None:
        labels, classifies = (
            batch.targets,
            self.labelled and isinstance(self.likelihood, Categorical),
        )
        whole = classifies and isinstance(labels, Tensor) and not labels.is_floating_point()
        return labels.long() if whole else None

    def _aligned(self, values: Tensor, batch: Batch) -> tuple[Tensor, Tensor | None]:
        assert self.likelihood is not None
        attended = positions(batch.attended, values)
        if not self.labelled:
            return values, attended
        targets, labelled = self.likelihood.aligned(batch.targets, values)
        return targets, attended if labelled is None else labelled


def _mean(values: Tensor, counted: Tensor | None) -> Tensor:
    if counted is None:
        return values.mean()
    share = values.numel() // counted.numel()
    return values.where(counted, 0).sum() / (share * counted.sum()).clamp(min=1)


def _placed(tensor: Tensor, device: torch.device) -> Tensor:
    """A half-precision model is trained in float32, so its inputs are too."""
    half = tensor.dtype in (torch.float16, torch.bfloat16)
    return sent(tensor, device).float() if half else sent(tensor, device)


def strange_labels(labels: Tensor, classes: int) -> Tensor:
    """Those that are neither a class nor a mark for none."""
    labels = labels.long()
    found = labels[(labels < 0) | (labels >= classes)]
    return found[(found != IGNORED) & (found != VOID)] if len(found) else found


def _check_labels(labels: Tensor, classes: int) -> None:
    if len(strange := strange_labels(labels, classes)):
        raise UserError(
            f"A label is {int(strange[0])}, but the model has classes 0 to {classes - 1}: "
            f"mark samples or pixels without a label as {IGNORED}."
        )
