"""Which axes of a model's inputs may change their length, found by trying."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from itertools import count

import torch
from torch import Tensor, nn

from bayesnas.task import Batch

Axis = tuple[int, int]
"""The number of an input tensor, and one of its axes."""
TRACED_SAMPLES = 2  # torch.export takes a length of 1 for a constant


def batch_axes(example: Batch) -> list[Axis]:
    rows = (example.samples,)
    return [(index, 0) for index, x in enumerate(example.inputs()) if x.shape[:1] == rows]


def size_axes(model: nn.Module, example: Batch) -> list[Axis]:
    """Equally long axes, such as those of tokens and their mask, are tried together."""
    groups = defaultdict(list)
    for index, tensor in enumerate(example.inputs()):
        for axis, length in enumerate(tensor.shape):
            if axis and length > 1:
                groups[axis, length].append((index, axis))
    free = (axes for axes in groups.values() if any(_scaled(model, example, axes)))
    return [axis for axes in free for axis in axes]


def other_sizes(model: nn.Module, example: Batch, axes: Collection[Axis]) -> list[Batch]:
    """Batches that the model takes: one scaled as a whole, and one a little longer if it can."""
    longer = _resized(example, axes, lambda length: length + 1)
    scaled = next(_scaled(model, example, axes), None)
    return [*([scaled] if scaled else []), *([longer] if takes(model, longer) else [])]


def takes(model: nn.Module, batch: Batch) -> bool:
    try:
        batch.cloned().run(model)
    except Exception:  # the user's own code ran
        return False
    return True


def _scaled(model: nn.Module, example: Batch, axes: Collection[Axis]) -> Iterator[Batch]:
    for change in (lambda length: length // 2), (lambda length: 2 * length):
        if takes(model, batch := _resized(example, axes, change)):
            yield batch


def _resized(batch: Batch, axes: Collection[Axis], change: Callable[[int], int]) -> Batch:
    """By the nearest neighbour, so that tokens stay valid and padding stays at its end."""
    numbers = count()

    def resize(tensor: Tensor) -> Tensor:
        number = next(numbers)
        for axis in (axis for index, axis in axes if index == number):
            length = tensor.shape[axis]
            places = torch.linspace(0, length - 1, max(change(length), 2))
            tensor = tensor.index_select(axis, places.round().long())
        return tensor

    return replace(batch, targets=None, listed=False).map(resize)
