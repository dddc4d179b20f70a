"""A user's model and batches, made ready to train, and the model handed back as it came."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from operator import methodcaller
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from bayesnas.engine.descent import Decay, Descent, MakeOptimizer, MakeSchedule
from bayesnas.engine.hardware import Hardware
from bayesnas.engine.scoring import Scores, evaluate
from bayesnas.engine.step_guard import StepGuard
from bayesnas.engine.verdict import Verdict
from bayesnas.errors import UserError, first_line
from bayesnas.modules import check_module, copy_model, named_tensors, start_training
from bayesnas.settings import Pruning, Schema, from_keywords
from bayesnas.task import Batch, Batches, Loss, task_for
from bayesnas.task.batch import check_batches
from bayesnas.task.splitting import Joined, split_batches

LEAST_BATCH_FOR_NEW_NORMS = 4
USUAL_LOSSES = 0.03, 30.0  # a loss of the user's that starts outside these is scaled into them


@dataclass(frozen=True)
class Customs:
    """The keywords of a Python call that are objects, and so cannot be settings of a command.

    With `split`, the batches are shuffled, and some samples are held out unless there are others.
    """

    loss: Loss = None
    optimizer: MakeOptimizer | None = None
    schedule: MakeSchedule | None = None
    validation: Batches | None = None
    score: Callable[[nn.Module], float] | None = None
    split: bool = False


def sort_keywords(schema: type[Schema], keywords: Mapping[str, Any]) -> tuple[Schema, Customs]:
    own = {item.name for item in fields(Customs)} - {"split"}
    settings = from_keywords(schema, {k: v for k, v in keywords.items() if k not in own}, own)
    return settings, Customs(**{k: v for k, v in keywords.items() if k in own}, split=True)


class Judged(NamedTuple):
    score: float
    scores: Scores | None  # behind it, unless it is the user's own

    @property
    def rank(self) -> tuple[float, float]:
        """Accuracies on few samples often tie. A score that is no number is the worst."""
        key = self.score, -self.scores.loss if self.scores else 0.0
        return (-math.inf, 0.0) if math.isnan(sum(key)) else key


class Workload:
    """`model` is a copy on the device, in float32 at least. What does not fit is refused."""

    def __init__(
        self,
        model: nn.Module,
        batches: Batches,
        hardware: Hardware,
        customs: Customs,
        ours: bool = False,
    ) -> None:
        """A model that is `ours` is known to take channels-last tensors."""
        check_module(model)
        check_batches(batches)
        self.given, self.customs, self._hardware = model, customs, hardware
        self.model = copy_model(model).to(hardware.device)
        for tensor in named_tensors(self.model).values():
            if tensor.dtype in (torch.float16, torch.bfloat16):
                tensor.data = tensor.data.float()
        first = next(iter(batches))
        self.task = task = task_for(self.model, first, customs.loss)
        self.example = task.load(first, hardware.device)
        self.batches, self.validation, self._scoring = batches, customs.validation, task
        if self.validation is not None:
            check_batches(self.validation, "validation batches")
            form = task_for(self.model, next(iter(self.validation)), customs.loss).form
            self._scoring = replace(task, form=form)
        self.held_out = True
        if customs.split:
            holding_out = self.validation is None and customs.score is None
            self.batches, scored, apart = split_batches(batches, task, holding_out)
            self.validation, self.held_out = self.validation or scored, apart or not holding_out
        self._channels_last = ours or self._takes_channels_last()
        self.place(self.model)

    def join_for_norms(self) -> None:
        """A new batch norm has no stored statistics to use instead of a tiny batch's."""
        count = -(-LEAST_BATCH_FOR_NEW_NORMS // self.example.samples)
        if (
            count > 1
            and self.customs.split
            and any(isinstance(x, _BatchNorm) for x in self.model.modules())
        ):
            self.batches = Joined(self.batches, self.task, count)

    def place(self, model: nn.Module) -> None:
        self._hardware.place(model, channels_last=self._channels_last)

    def descent(
        self, named: Mapping[str, nn.Parameter], usual: MakeOptimizer, decay: Decay, steps: int
    ) -> Descent:
        schedule = self.customs.schedule and (self.customs.schedule, steps)
        return Descent(named, self.customs.optimizer or usual, decay, schedule)

    def guard(
        self, descents: Sequence[Descent], settings: Pruning, scores: Scores, boldness: float = 1.0
    ) -> StepGuard | None:
        """For our own optimisers, which then do no decay. `scores` are on training data."""
        if not self.guards(settings) or not descents:
            return None
        if scores.chance is None:  # nothing says what units the loss is in
            size = abs(scores.loss) or 1.0
            scale = min(max(size, USUAL_LOSSES[0]), USUAL_LOSSES[1]) / size
        else:
            scale = 1 / (scores.chance.variance or 1.0)
        return StepGuard(descents, settings.weight_decay / (1 - settings.momentum), scale, boldness)

    def guards(self, settings: Pruning) -> bool:
        """The published penalty's steps are sized to match those of plain SGD."""
        return settings.safeguards and self.customs.optimizer is None and settings.lambda_ is None

    def on_training_data(
        self, model: nn.Module, batches: Sequence[Batch], teacher: nn.Module | None = None
    ) -> Scores:
        """The first rank's, so that all ranks act alike."""
        return self._hardware.agreed(
            evaluate(
                model, batches, self.task, self._hardware, model if teacher is None else teacher
            )
        )

    def evaluate(self, model: nn.Module, teacher: nn.Module | None = None) -> Scores | None:
        if self.validation is None:
            return None
        return evaluate(model, self.validation, self._scoring, self._hardware, teacher)

    def judge(
        self, model: nn.Module, handed_back: Callable[[], nn.Module], teacher: nn.Module | None
    ) -> Judged | None:
        """By the user's `score` of the model as they would get it; else by the accuracy, or minus
        the loss, on the validation data.
        """
        if self.customs.score is None:
            scores = self._hardware.agreed(self.evaluate(model, teacher))
            return Judged(scores.score, scores) if scores else None
        try:
            with self._hardware.forked_randomness(), torch.no_grad():
                score = float(self.customs.score(handed_back()))
        except Exception as error:  # the user's own code ran
            raise UserError(f"score(model) must give a number: {first_line(error)}") from error
        return Judged(self._hardware.agreed(score), None)

    def verdict(
        self, before: Judged | None, after: Judged | None, note: str = ""
    ) -> Verdict | None:
        if after is None:
            return None
        first, scores = before and before.score, after.scores
        if scores is None:
            return Verdict("score", first, after.score, None, True, None, note)
        measure = "loss" if scores.accuracy is None else "accuracy"
        chance = scores.chance and scores.chance.score
        return Verdict(measure, first, after.score, scores.samples, self.held_out, chance, note)

    def placed_as_given(self, model: nn.Module) -> nn.Module:
        """In place and in eval mode: each tensor gets its first device, type and memory format."""
        given = named_tensors(self.given)
        usual = next((x for x in given.values() if x.is_floating_point()), torch.empty(0))
        for name, tensor in named_tensors(model).items():
            like = given.get(name, usual)
            layout = torch.contiguous_format
            if like.dim() == tensor.dim() == 4 and not like.is_contiguous():
                layout = torch.channels_last
            dtype = like.dtype if tensor.is_floating_point() else tensor.dtype
            tensor.data = tensor.data.to(like.device, dtype, copy=True, memory_format=layout)
        return model.eval()

    @torch.no_grad()
    def _takes_channels_last(self) -> bool:
        """It is faster, but `x.view(len(x), -1)` after a convolution fails on it."""
        if not any(isinstance(module, nn.Conv2d) for module in self.model.modules()):
            return False
        model, batch = copy_model(self.model, share_weights=True), self.example.repeated(2)
        self._hardware.place(model)
        try:
            with self._hardware.forked_randomness():
                for prepare in methodcaller("eval"), start_training:
                    prepare(model)
                    self.task.run(model, batch.cloned())
        except RuntimeError:
            return False
        return True
