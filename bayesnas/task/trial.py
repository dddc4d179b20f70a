"""Work out a task from a model and one batch, by trial, and refuse those that do not fit."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from bayesnas.devices import forked_randomness
from bayesnas.errors import UserError, first_line
from bayesnas.task.batch import Batch, describe, tensors_in
from bayesnas.task.forms import Parameters, forms_of
from bayesnas.task.likelihoods import IGNORED, LIKELIHOODS, Categorical, Gaussian, Likelihood
from bayesnas.task.outputs import all_outputs, main_output, own_loss
from bayesnas.task.task import OwnLoss, Task, strange_labels

Loss = str | Callable[[Any, Any], Tensor] | None
DEFAULT_LOSS = "cross_entropy"
MEASURING_SAMPLES = 2


def task_for(model: nn.Module, raw: Any, loss: Loss, *, measuring: bool = False) -> Task:
    """`raw` is a batch as the loader gives it.

    For `measuring` curvature, targets only say which positions count, and need not fit the loss.
    """
    if not (loss is None or callable(loss) or loss in LIKELIHOODS):
        raise UserError(
            f"Unknown loss {loss!r}: give a function, or one of {', '.join(LIKELIHOODS)}."
        )
    parameters, failures = Parameters(model), []
    like = next((p for p in model.parameters() if p.is_floating_point()), torch.empty(0))
    strided = not all(tensor.is_contiguous() for tensor in tensors_in(raw))
    for contiguous, form in product([False, True][: 1 + strided], forms_of(raw, parameters)):
        batch = (plain := Task(form, contiguous=contiguous)).load(raw)
        try:
            if not batch.samples:
                raise UserError("the inputs hold no tensor with a row for each sample")
            example = batch.repeated(min(batch.samples, MEASURING_SAMPLES)) if measuring else batch
            example = example.map(lambda tensor: _beside(tensor, like))
            with torch.no_grad(), forked_randomness(like.device):
                task = _Trial(model, example, loss, measuring).task(plain, parameters, raw)
        except Exception as error:  # the user's own code ran
            failures.append((batch, error))
        else:
            if measuring and task.classes and len(strange_labels(batch.targets, task.classes)):
                return replace(
                    task, labelled=False, padded_labels=False, classes=None
                )  # placeholders
            task.load(raw)
            return task
    batch, cause = failures[0]
    under = f" under loss={getattr(loss, '__name__', loss)}" if loss else ""
    raise UserError(
        f"{type(model).__name__} does not fit inputs of shape {describe(batch.inputs())} and "
        f"targets of shape {describe(batch.targets)}{under}: {first_line(cause)}"
    ) from cause


def _beside(tensor: Tensor, weight: Tensor) -> Tensor:
    """Half-precision inputs follow a model that has been widened."""
    half = tensor.dtype in (torch.float16, torch.bfloat16)
    return tensor.to(weight.device, weight.dtype if half else None)


class _Trial:
    def __init__(self, model: nn.Module, batch: Batch, loss: Loss, measuring: bool) -> None:
        self.model, self.batch, self.loss, self.measuring = model, batch, loss, measuring

    def task(self, task: Task, parameters: Parameters, raw: Any) -> Task:
        if self.batch.targets is None:
            return self._unlabelled(task)
        if callable(self.loss):
            return self._matched(replace(task, criterion=self.loss))
        own = None
        # Beside `(inputs, targets)`, a loss that is named overrules the model's own.
        is_input = parameters.targets in self.batch.kwargs or len(self.batch.args) > len(
            parameters.names
        )
        if parameters.targets and not is_input and (self.loss is None or isinstance(raw, Mapping)):
            own = self._own(task, parameters.targets)
        elif isinstance(raw, Mapping) and "labels" in raw and parameters.any_keyword:
            with suppress(TypeError):  # a wrapper's model may not take them
                own = self._own(task, "labels")
        return self._matched(own) if own else self._named(task)

    def _outputs(self, task: Task) -> Any:
        with task.steady(self.model):
            return task.run(self.model, self.batch.cloned())

    def _own(self, task: Task, keyword: str) -> Task | None:
        for own in OwnLoss(keyword), OwnLoss(keyword, only_in_training=True):
            if own_loss(self._outputs(replace(task, own=own))) is not None:
                with suppress(Exception):
                    self._outputs(task)
                    return replace(task, own=own)
                return replace(task, own=replace(own, always_needed=True))
        return None

    def _unlabelled(self, task: Task) -> Task:
        if callable(self.loss):
            raise UserError("that loss needs targets, and the batches have none")
        task, outputs = replace(task, labelled=False), self._outputs(task)
        writes_text = getattr(self.model, "can_generate", bool)()
        if self.loss is None and not (writes_text or self.measuring):
            task = replace(task, likelihood=Gaussian(), pick=all_outputs)
        else:
            task = replace(task, likelihood=self._fitting(self.loss, outputs, None)[0])
        self._check_finite(task.predictions(outputs, self.batch))
        return task

    def _named(self, task: Task) -> Task:
        outputs, targets = self._outputs(task), self.batch.targets
        fitting = self._fitting(self.loss, outputs, targets) if isinstance(targets, Tensor) else []
        if not fitting and self.measuring:
            likelihood = self._fitting(self.loss, outputs, None)[0]
            return replace(task, likelihood=likelihood, labelled=False)
        values = main_output(outputs, self.batch)
        if not fitting:
            kind = targets.dtype if isinstance(targets, Tensor) else type(targets).__name__
            raise UserError(
                f"{self.loss or DEFAULT_LOSS} cannot compare outputs of shape {list(values.shape)} "
                f"with these targets ({kind}); loss= takes {', '.join(LIKELIHOODS)} or a function"
            )
        task = self._with(task, fitting[0])
        if not self.measuring:
            self._check_finite(task.figures(outputs, self.batch).loss)
        if not isinstance(task.likelihood, Categorical) or targets.is_floating_point():
            return task
        return replace(task, classes=values.shape[task.likelihood.axis])

    def _matched(self, task: Task) -> Task:
        """A loss that equals a likelihood's gets its exact curvature, and its distillation."""
        task, labels = replace(task, likelihood=None), self.batch.targets
        if isinstance(labels, Tensor) and (labels == IGNORED).all():  # then all losses agree
            self.batch = replace(self.batch, targets=torch.zeros_like(labels))
        outputs, targets = self._outputs(task), self.batch.targets
        value = task.criterion(outputs, targets) if task.criterion else own_loss(outputs)
        if not isinstance(value, Tensor) or value.dim():
            raise UserError(f"the loss must be a scalar tensor, but has shape {describe(value)}")
        for name in LIKELIHOODS if isinstance(targets, Tensor) else ():
            with suppress(UserError):
                for likelihood in self._fitting(name, outputs, targets):
                    plain = Task(likelihood=likelihood).figures(outputs, self.batch)
                    same = not plain.support or math.isclose(plain.loss, value, rel_tol=1e-4)
                    if same and self._on_other_labels(task, likelihood, outputs):
                        return self._with(task, likelihood)
        self._check_finite(value)
        return task

    def _on_other_labels(self, task: Task, likelihood: Likelihood, outputs: Any) -> bool:
        """Class weights, or an `ignore_index` of 0, need not show on one batch's own labels."""
        labels = self.batch.targets
        if (
            not (task.criterion and isinstance(likelihood, Categorical))
            or labels.is_floating_point()
        ):
            return True
        classes = main_output(outputs, self.batch).shape[likelihood.axis]
        for order in torch.arange(classes), torch.arange(classes).flip(0):
            others = order[torch.arange(labels.numel()) % classes].view(labels.shape).to(labels)
            plain = Task(likelihood=likelihood).figures(
                outputs, replace(self.batch, targets=others)
            )
            if not math.isclose(plain.loss, task.criterion(outputs, others), rel_tol=1e-4):
                return False
        return True

    def _fitting(self, name: Any, outputs: Any, targets: Tensor | None) -> list[Likelihood]:
        tokens = isinstance(outputs, Mapping) and "logits" in outputs
        return LIKELIHOODS[name or DEFAULT_LOSS](main_output(outputs, self.batch), targets, tokens)

    def _with(self, task: Task, likelihood: Likelihood) -> Task:
        attended, labels = self.batch.attended, self.batch.targets
        decodes = getattr(getattr(self.model, "config", None), "is_encoder_decoder", False)
        padded = attended is not None and attended.shape == labels.shape and not decodes
        padded = padded and isinstance(likelihood, Categorical) and not labels.is_floating_point()
        return replace(task, likelihood=likelihood, padded_labels=padded)

    def _check_finite(self, values: Any) -> None:
        if not self.measuring and not all(x.isfinite().all() for x in tensors_in(values)):
            raise UserError("the loss is not finite; check its weights and the data for NaNs")
