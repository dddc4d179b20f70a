"""Training in two stages: the dense network, then the smaller one with that as its teacher."""

import copy
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.nn import functional

from bayesnas.compress.settings import CompressSettings
from bayesnas.compress.whiten import step_whitened
from bayesnas.data.dataset import Augmentation
from bayesnas.data.loader import Loader, TrainingLoader
from bayesnas.engine.hardware import Hardware
from bayesnas.engine.losses import loss_of
from bayesnas.engine.trainer import Batches, Trainer, cosine


class Distiller(Trainer):
    """Steps are numbered through both stages, and each stage has a cosine of its own.

    `teacher` is frozen. If there is a dense stage, `appoint` gives it that stage's weights.
    """

    settings: CompressSettings

    def __init__(
        self,
        model: nn.Module,
        teacher: nn.Module,
        batches: Batches,
        settings: CompressSettings,
        hardware: Hardware,
    ) -> None:
        super().__init__(model, batches, settings, hardware, gate_lr=settings.gate_lr)
        self.dense_steps = (settings.dense.epochs or 0) * len(batches)
        self.total += self.dense_steps
        self.teacher = teacher.eval().requires_grad_(False)
        hardware.place(teacher)
        if self.dense_steps:
            self.saved["teacher"] = teacher
        # Without augmentation, the teacher's outputs are computed once and looked up by row.
        self._fixed: TrainingLoader | None = None
        if isinstance(batches, TrainingLoader) and batches.augmentation == Augmentation():
            self._fixed, self.batches = batches, copy.copy(batches)
            self.batches.targets = torch.arange(len(batches.targets), device=hardware.device)

    @property
    def decay(self) -> float:
        if self.step < self.dense_steps:
            return cosine(self.step, self.dense_steps) * self.settings.dense.lr / self.settings.lr
        return cosine(self.step - self.dense_steps, self.total - self.dense_steps)

    def appoint(self, dense: nn.Module) -> None:
        self.hardware.share(dense.buffers())
        self.teacher.load_state_dict(dense.state_dict())
        self.bind({})

    def objective(self, inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        loss, outputs = super().objective(inputs, targets)
        if self.step < self.dense_steps or not (share := self.settings.distil):
            return loss, outputs
        taught = self.teacher(inputs) if self._fixed is None else self.lessons[self._rows]
        return (1 - share) * loss + share * self._imitation(outputs, taught.float()), outputs

    def descend(self) -> None:
        # The published penalty's steps are sized to match those of SGD.
        if self.settings.whiten and self.step >= self.dense_steps and not self.settings.lambda_:
            step_whitened(self.optimizer, self.total - self.dense_steps)
        super().descend()

    def _imitation(self, outputs: Tensor, taught: Tensor) -> Tensor:
        name, softening = self.settings.loss, self.settings.softening
        if name != "cross_entropy":
            return loss_of(name, outputs, taught.sigmoid() if name == "bce" else taught)
        ours, theirs = ((logits.float() / softening).log_softmax(1) for logits in (outputs, taught))
        divergence = functional.kl_div(ours, theirs, reduction="none", log_target=True)
        return softening**2 * divergence.sum(1).mean()

    def _next_batch(self) -> tuple[Tensor, Tensor]:
        inputs, targets = super()._next_batch()
        if self._fixed is None:
            return inputs, targets
        self._rows = targets
        return inputs, self._fixed.targets[targets]

    @cached_property
    def lessons(self) -> Tensor:
        fixed = self._fixed
        assert fixed is not None
        in_order = Loader(fixed.dataset, fixed.split, fixed.batch_size, self.hardware.device)
        return torch.cat([self.teacher(inputs) for inputs, _ in in_order])
