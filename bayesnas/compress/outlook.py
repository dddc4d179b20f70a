"""What the steps that a compression has left will cost, for the estimate of its time."""

import time
from collections.abc import Callable

import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from bayesnas.compress.reduction import Reduction
from bayesnas.engine.observer import Stretch
from bayesnas.modules import copy_model, start_training
from bayesnas.surgery.prunable import Prunable
from bayesnas.task import Batches
from bayesnas.task.batch import tensors_in


class Outlook:
    """MACs say little of a narrow network's time, so the first cut and a preview of the last
    are timed. Until then, as in a resumed run, all steps are taken to cost the same.
    """

    def __init__(self, reduction: Reduction, teacher: nn.Module) -> None:
        self._reduction, self._teacher = reduction, teacher
        self._first, self._last, self._teaching, self._teaches_once = 1.0, 1.0, 0.0, False
        self._timed = False

    def measure(self, preview: Prunable) -> None:
        reduction, work = self._reduction, self._reduction.work
        distillation = reduction.distillation
        if preview is not reduction.network or distillation.runs_teacher:
            self._first = self._last = self._passes(reduction.network.model)
            self._timed = True
        if preview is not reduction.network:
            self._last = self._passes(preview.model)
        if distillation.runs_teacher:
            self._teaching = self._seconds(lambda: work.task.taught(self._teacher, work.example))
            with reduction.trainer.hardware.forked_randomness():
                self._teaches_once = distillation.remembers and not _augments(work.batches)

    def stretches(self) -> list[Stretch]:
        reduction, cycle = self._reduction, self._reduction.cycle

        def cost(done: int) -> float:
            progress = (done - 1) / max(cycle.rounds - 1, 1)
            return self._first * (self._last / self._first) ** progress

        step, total = reduction.trainer.step, reduction.trainer.total
        taught = reduction.start + len(reduction.work.batches) if self._teaches_once else total
        plain = [Stretch(total, self._last, measures=False)]
        found = []
        for stretch in reduction.fit.stretches(cycle.done, cost) if reduction.fit else plain:
            if step < taught:
                end = min(stretch.end, taught)
                found.append(Stretch(end, stretch.cost + self._teaching, measures=False))
            found.append(stretch)
            step = stretch.end
        return [stretch._replace(timed=self._timed) for stretch in found]

    def _passes(self, model: nn.Module) -> float:
        work, model = self._reduction.work, copy_model(model, share_weights=True)
        start_training(model, self._reduction.trainer.stage.holds_norms or work.example.samples < 2)

        def passes() -> None:
            outputs = tensors_in(work.task.run(model, work.example.cloned()))
            if sums := [x.sum() for x in outputs if x.requires_grad]:
                torch.autograd.backward(sums)

        return self._seconds(passes)

    def _seconds(self, function: Callable[[], object]) -> float:
        """The least of a few calls, since the first prepares its kernels."""
        trainer, times = self._reduction.trainer, []
        with trainer.hardware.forked_randomness(), trainer.stage.context:
            for _ in range(3):
                start = time.perf_counter()
                with trainer.hardware.autocast():
                    function()
                if trainer.hardware.device.type == "cuda":
                    torch.cuda.synchronize()
                times.append(time.perf_counter() - start)
        return min(times)


def _augments(batches: Batches) -> bool:
    """Whether a sample differs when it is read again."""
    if not isinstance(batches, DataLoader):
        return False
    if isinstance(batches.dataset, IterableDataset) or batches.batch_sampler is None:
        return True
    index = next(iter(batches.batch_sampler))[0]
    return not all(map(torch.equal, *(tensors_in(batches.dataset[index]) for _ in range(2))))
