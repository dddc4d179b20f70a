"""Batches of texts, each padded only to its own longest."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from bayesnas.data.dataset import Dataset, Split
from bayesnas.data.loader import Placement, scaled_targets, shared_batch_size
from bayesnas.devices import sent

POOL = 8  # training batches whose texts are sorted by length together

TextBatch = tuple[dict[str, Tensor], Tensor]


class TextLoader:
    """For evaluation. `split` is sorted, the longest texts first."""

    def __init__(
        self, dataset: Dataset, split: Split, batch_size: int, device: torch.device | str = "cpu"
    ) -> None:
        self.dataset, self.batch_size, self.device = dataset, batch_size, device
        self.split = split.subset(_longest_first(dataset, split))

    def __len__(self) -> int:
        return -(-len(self.split.targets) // self.batch_size)

    def __iter__(self) -> Iterator[TextBatch]:
        for places in torch.arange(len(self.split.targets)).split(self.batch_size):
            yield _batch(self.dataset, self.split.subset(places), self.device)


@dataclass(frozen=True)
class TextTraining:
    """Shuffled, whole batches of texts of similar length, by PyTorch's global random numbers.

    The first is the longest of its pool, as MACs and latency are measured on it.
    """

    dataset: Dataset
    batch_size: int
    hardware: Placement

    @property
    def _size(self) -> int:
        samples = len(self.dataset.train.targets)
        return shared_batch_size(self.batch_size, samples, self.hardware.ranks)

    def __len__(self) -> int:
        return len(self.dataset.train.targets) // self._size

    def __iter__(self) -> Iterator[TextBatch]:
        return self.starting_at(0)

    def starting_at(self, index: int) -> Iterator[TextBatch]:
        order = torch.randperm(len(self.dataset.train.targets))[: len(self) * self._size]
        turns = torch.rand(len(self))
        turns[0] = -1
        pools = zip(order.split(POOL * self._size), turns.split(POOL), strict=True)
        return self._batches(list(pools)[index // POOL :], index % POOL)

    def _batches(self, pools: list[tuple[Tensor, Tensor]], skipped: int) -> Iterator[TextBatch]:
        dataset, hardware = self.dataset, self.hardware
        for places, turns in pools:
            pool = dataset.train.subset(places)
            batches = _longest_first(dataset, pool).view(len(turns), -1)[turns.argsort()]
            for own in batches[skipped:, hardware.rank :: hardware.ranks]:
                yield _batch(dataset, pool.subset(own), hardware.device)
            skipped = 0


def rows_of(split: Split) -> Tensor:
    """Where the corpus has the split's texts."""
    assert isinstance(split.inputs, Tensor)
    return split.inputs[:, 0]


def _longest_first(dataset: Dataset, split: Split) -> Tensor:
    assert dataset.corpus is not None
    return dataset.corpus.lengths(rows_of(split)).argsort(descending=True, stable=True)


def _batch(dataset: Dataset, split: Split, device: torch.device | str) -> TextBatch:
    assert dataset.corpus is not None
    inputs = {key: sent(x, device) for key, x in dataset.corpus.encode(rows_of(split)).items()}
    if dataset.predicts == "tokens":
        return inputs, inputs["input_ids"].clone()
    return inputs, sent(scaled_targets(dataset, split), device)
