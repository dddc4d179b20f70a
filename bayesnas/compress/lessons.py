"""A teacher's outputs, which need computing only once for a sample that is not augmented."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from bayesnas.graph.compare import mismatch
from bayesnas.task import Batch, Task

MOST_BYTES, BYTES_AN_ENTRY = 2**27, 700
ROUNDING = 0.02  # how far a sample's outputs may differ between batches, even in bfloat16


class Lessons:
    """Knows up to so many `samples` again by their bytes, if those are on the CPU."""

    def __init__(self, teacher: nn.Module, task: Task, samples: int) -> None:
        self._teacher, self._task, self._room = teacher, task, samples
        self._known: dict[int, Tensor] = {}

    def __call__(self, batch: Batch) -> Tensor:
        call = replace(self._task.for_inference(batch), targets=None)
        if not (self._room and all(x.is_cpu for x in call.inputs()) and call.joins(call)):
            return self._task.taught(self._teacher, batch)
        keys = _fingerprints(call)
        new = [row for row, key in enumerate(keys) if key not in self._known]
        if not new:
            return torch.stack([self._known[key] for key in keys])
        taught = self._task.taught(self._teacher, batch.take(new) if self._known else batch)
        if not self._known and not self._by_sample(batch, taught):
            self._room = 0
            return taught
        found = dict(zip((keys[row] for row in new), taught, strict=True))
        if len(self._known) < min(self._room, MOST_BYTES / (taught[0].nbytes + BYTES_AN_ENTRY)):
            self._known |= found
        return torch.stack([found[key] if key in found else self._known[key] for key in keys])

    def _by_sample(self, batch: Batch, taught: Tensor) -> bool:
        """A contrastive model's outputs, for one, depend on the rest of the batch."""
        if taught.shape[:1] != (batch.samples,):
            return False
        rows = [batch.samples - 1] * 2
        again = self._task.taught(self._teacher, batch.take(rows))
        return again.shape == taught[rows].shape and mismatch([again], [taught[rows]]) <= ROUNDING


def _fingerprints(batch: Batch) -> list[int]:
    outline = batch.outline(1)
    rows = (x.detach().reshape(len(x), -1).contiguous().view(torch.uint8) for x in batch.inputs())
    samples = zip(*(x.numpy() for x in rows), strict=True)
    return [hash((outline, *(part.tobytes() for part in parts))) for parts in samples]
