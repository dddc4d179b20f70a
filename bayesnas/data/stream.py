"""Samples that stay on disk until a batch needs them."""

import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from bayesnas.data.framing import Framing

BATCHES_AHEAD = 2
MOST_THREADS = 16


def cpus_of_a_rank() -> int:
    """Its share of those that affinity and a container's quota leave to this job.

    PyTorch's thread count is no guide: torchrun sets that to 1.
    """
    from joblib import cpu_count

    ranks = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
    return max(1, cpu_count() // int(os.environ.get("LOCAL_WORLD_SIZE", ranks)))


@dataclass(frozen=True)
class Stream:
    """Stands for a tensor of samples. `read` gives one, from its row, its shape and its framing.

    Reading draws no random numbers, so threads cannot change what a run computes.
    """

    read: Callable[[int, tuple[int, ...], Framing], Tensor]
    rows: Tensor
    sample_shape: tuple[int, ...]  # channels last
    dtype: torch.dtype
    converts_colours: bool = False  # whether `read` can make grey of colour
    files: Sequence[str] = ()  # by row, where each sample is an image file
    framing: Framing = Framing()

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.rows), *self.sample_shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __getitem__(self, indices: Tensor | slice) -> "Stream":
        return replace(self, rows=self.rows[indices])

    def batches(self, indices: Iterable[Tensor]) -> Iterator[Tensor]:
        """The samples at each of `indices`, read by threads that work a little ahead."""
        pool = ThreadPoolExecutor(min(MOST_THREADS, cpus_of_a_rank()))
        waiting: deque[list[Future[Tensor]]] = deque()

        def oldest() -> Tensor:
            return torch.stack([sample.result() for sample in waiting.popleft()])

        try:
            for batch in indices:
                rows = self.rows[batch].tolist()
                waiting.append([pool.submit(self._sample, row) for row in rows])
                if len(waiting) > BATCHES_AHEAD:
                    yield oldest()
            while waiting:
                yield oldest()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def load(self) -> Tensor:
        whole = torch.empty(self.shape, dtype=self.dtype)
        chunks = torch.arange(len(whole)).split(64)
        for indices, samples in zip(chunks, self.batches(chunks), strict=True):
            whole[indices] = samples
        return whole

    def _sample(self, row: int) -> Tensor:
        return self.read(row, self.sample_shape, self.framing)
