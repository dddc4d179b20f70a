"""The loss of a smaller network that has the dense one as its teacher."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor, nn

from bayesnas.compress.lessons import Lessons
from bayesnas.data.dataset import Augmentation
from bayesnas.data.loader import Loader, TrainingLoader
from bayesnas.task import Batch, Batches, Figures, Task


class Distillation:
    """An objective for its own `batches`. The teacher has `share` of it, or all without labels.

    For a user's loader, the teacher's outputs for so many `samples` are remembered.
    """

    def __init__(
        self,
        student: nn.Module,
        teacher: nn.Module,
        task: Task,
        batches: Batches,
        share: float,
        samples: int = 0,
    ) -> None:
        self._student, self._teacher, self._task = student, teacher, task
        self._share = 0.0 if task.likelihood is None else share
        self.batches, self._fixed, self._taught = batches, None, Lessons(teacher, task, samples)
        self.remembers = samples > 0 and next(teacher.parameters()).is_cpu
        # Without augmentation, the teacher's outputs are computed once and looked up by row.
        if isinstance(batches, TrainingLoader) and batches.augmentation == Augmentation():
            self._fixed, numbered = batches, copy.copy(batches)
            numbered.targets = torch.arange(len(batches.targets), device=batches.targets.device)
            self.batches = _Numbered(numbered)

    @property
    def runs_teacher(self) -> bool:
        """Within the steps."""
        return not self._task.labelled or (self._share > 0 and self._fixed is None)

    def __call__(self, batch: Batch) -> Figures:
        task, taught = self._task, None
        if not task.labelled:
            taught = self._taught(batch)
            values = task.predictions(task.run(self._student, batch), batch)
            return Figures(task.imitation(values, taught, batch), None, batch.samples)
        if self._fixed is not None:
            (rows,) = batch.targets
            batch = replace(batch, targets=self._fixed.targets[rows])
            taught = self._lessons[rows] if self._share else None
        elif self._share:
            taught = self._taught(batch)
        outputs = task.run(self._student, batch)
        if taught is None:
            return task.figures(outputs, batch)
        imitation = task.imitation(task.predictions(outputs, batch), taught, batch)
        figures = task.figures(outputs, batch)
        return figures._replace(loss=(1 - self._share) * figures.loss + self._share * imitation)

    @cached_property
    def _lessons(self) -> Tensor:
        fixed = self._fixed
        assert fixed is not None
        in_order = Loader(fixed.dataset, fixed.split, fixed.batch_size, fixed.targets.device)
        return torch.cat([self._task.taught(self._teacher, Batch((x,))) for x, _ in in_order])


class _Numbered:
    """A loader whose targets are row numbers, which must not be taken for labels."""

    def __init__(self, loader: TrainingLoader) -> None:
        self._loader = loader

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[tuple[Tensor, tuple[Tensor]]]:
        return self.starting_at(0)

    def starting_at(self, index: int) -> Iterator[tuple[Tensor, tuple[Tensor]]]:
        return ((inputs, (rows,)) for inputs, rows in self._loader.starting_at(index))
