"""Hold some samples of a user's batches out, and shuffle the rest.

A loader that is sorted by class would otherwise calibrate on one class, and end training on one.
"""

import copy
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
)

from bayesnas.task.batch import Batch, Batches
from bayesnas.task.task import Task

SHARE, MOST_SAMPLES = 0.1, 1000  # that are held out
LEAST_SAMPLES = 20  # with fewer in all, none can be spared
MOST_BYTES = 2**30  # of batches that are read into memory to be split


class Parted(NamedTuple):
    """Where no sample can be kept out of training, `scored` has some training batches."""

    training: Batches
    scored: Batches | None
    held_out: bool


def split_batches(batches: Batches, task: Task, holding_out: bool) -> Parted:
    indexed = isinstance(batches, DataLoader) and not isinstance(batches.dataset, IterableDataset)
    if indexed and getattr(batches, "batch_sampler", None) is not None:
        return _split_loader(batches, holding_out)
    if isinstance(batches, Sequence):
        return _split_list([task.load(raw) for raw in batches], holding_out)
    if (listed := _in_memory(batches, task)) is not None:
        return _split_list(listed, holding_out)
    count = -(-MOST_SAMPLES // task.load(next(iter(batches))).samples) * holding_out
    return Parted(
        batches, [task.load(raw).cloned() for raw in islice(batches, count)] or None, False
    )


def _held_out(samples: int, holding_out: bool) -> list[int]:
    count = min(round(SHARE * samples), MOST_SAMPLES) * (holding_out and samples >= LEAST_SAMPLES)
    return sorted(torch.randperm(samples)[:count].tolist())


def _split_loader(loader: Any, holding_out: bool) -> Parted:
    """By the data set's indices, so that a shuffle cannot bring a held-out sample back."""
    source, size = loader.batch_sampler, loader.batch_size
    drawn = [list(batch) for batch in source]
    indices = list(dict.fromkeys(index for batch in drawn for index in batch))
    plain = type(source) is BatchSampler and (
        type(source.sampler) in (SequentialSampler, RandomSampler, SubsetRandomSampler)
    )
    if plain:  # with what `drop_last` left out
        indices = list(dict.fromkeys(source.sampler))
    held = [indices[place] for place in _held_out(len(indices), holding_out)]
    apart = set(held)
    if plain:
        rest = SubsetRandomSampler([index for index in indices if index not in apart])
        training: Any = BatchSampler(rest, source.batch_size, source.drop_last)
        training = training if len(training) else BatchSampler(rest, source.batch_size, False)
    else:  # the user's own order and weights
        training = _Without(source, apart, len(drawn))
    scored = list(BatchSampler(held, size or len(drawn[0]), False)) if held else drawn
    return Parted(
        _drawing(loader, training), _drawing(loader, scored) if holding_out else None, bool(held)
    )


def _drawing(loader: Any, batch_sampler: Any) -> Batches:
    loader = copy.copy(loader)
    vars(loader).update(batch_sampler=batch_sampler, generator=None, _iterator=None)
    return loader


@dataclass
class _Without:
    source: Iterable[Sequence[Any]]
    held: set[Any]
    length: int

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[list[Any]]:
        return filter(None, ([i for i in batch if i not in self.held] for batch in self.source))


def _in_memory(batches: Batches, task: Task) -> list[Batch] | None:
    """Unless they are too many, or differ from one pass to the next."""
    first, second = (task.load(next(iter(batches))).cloned().tensors() for _ in range(2))
    same = len(first) == len(second) and all(map(torch.equal, first, second))
    if not same or len(batches) * sum(tensor.nbytes for tensor in first) > MOST_BYTES:
        return None
    return [task.load(raw).cloned() for raw in batches]


def _split_list(batches: list[Batch], holding_out: bool) -> Parted:
    batches = [batch for batch in batches if batch.samples]
    size = max(batch.samples for batch in batches)
    small = sum(x.nbytes for batch in batches for x in batch.tensors()) <= MOST_BYTES
    pools = (
        [Batch.joined(batches)] if small and all(b.joins(batches[0]) for b in batches) else batches
    )
    held = set(_held_out(sum(pool.samples for pool in pools), holding_out))
    training, scored, start = [], [], 0
    for pool in pools:
        apart = [row for row in range(pool.samples) if start + row in held]
        scored += [pool.take(rows) for rows in BatchSampler(apart, size, False)]
        training.append((pool, [row for row in range(pool.samples) if start + row not in held]))
        start += pool.samples
    return Parted(
        _Shuffled(training, size), (scored or batches) if holding_out else None, bool(held)
    )


@dataclass
class Joined:
    """Every `count` of `batches` as one, where their shapes agree."""

    batches: Batches
    task: Task
    count: int

    def __len__(self) -> int:
        return max(len(self.batches) // self.count, 1)

    def __iter__(self) -> Iterator[Batch]:
        loaded = map(self.task.load, self.batches)
        while parts := [batch.cloned() for batch in islice(loaded, self.count)]:
            yield from [Batch.joined(parts)] if all(x.joins(parts[0]) for x in parts) else parts


@dataclass
class _Shuffled:
    """Batches of up to `size` samples, each from one of `pools`, and from those of its rows."""

    pools: list[tuple[Batch, list[int]]]
    size: int

    def __len__(self) -> int:
        return sum(-(-len(rows) // self.size) for _, rows in self.pools)

    def __iter__(self) -> Iterator[Batch]:
        parts = [
            (pool, part)
            for pool, rows in self.pools
            for part in BatchSampler(SubsetRandomSampler(rows), self.size, False)
        ]
        for place in torch.randperm(len(parts)).tolist():
            yield parts[place][0].take(parts[place][1])
