"""The means of what layers read and of what branches give, streamed over calibration batches."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bayesnas.graph.recurrent_steps import recur
from bayesnas.modules import named_tensors
from bayesnas.operators.intercept import Intercepting, LayerCall, changing_outputs
from bayesnas.operators.products import Product
from bayesnas.surgery.coupling import Coupling
from bayesnas.surgery.sites import Sites
from bayesnas.task import Batch, Task


class Means:
    """Of rows, by any key."""

    def __init__(self) -> None:
        self._sums: dict[Any, tuple[Any, int]] = {}

    def add(self, key: Any, rows: Tensor, repeats: int = 1) -> None:
        """`rows` lie along the last axis but one."""
        total, count = self._sums.get(key, (0, 0))
        rows = rows.detach().to(torch.promote_types(rows.dtype, torch.float32))
        self._sums[key] = total + repeats * rows.sum(-2), count + repeats * rows.shape[-2]

    def of(self, key: Any) -> Tensor:
        total, count = self._sums[key]
        return total / count

    def found(self) -> dict[Any, Tensor]:
        return {key: self.of(key) for key, (_, count) in self._sums.items() if count}


class BranchMeans:
    """By unit, while the model runs under `watching` on the batches that came through `noting`."""

    def __init__(self, coupling: Coupling, sites: Sites, task: Task) -> None:
        self._branches = {unit: coupling.branches[unit] for unit in sites.branches}
        self._task, self.means = task, Means()
        self._unpadded: Tensor | None = None

    def watching(self, model: nn.Module) -> AbstractContextManager[None]:
        adders = {b.path: partial(self._add, u, b.channel_axis) for u, b in self._branches.items()}
        return changing_outputs(model, adders)

    def noting(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        for batch in filter(lambda batch: batch.samples, map(self._task.without_ignored, batches)):
            self._unpadded = self._task.unpadded(batch)
            yield batch

    def _add(self, unit: int, axis: int | None, x: Tensor) -> Tensor:
        rows = x.reshape(-1, 1) if axis is None else x.movedim(axis, -1).flatten(0, -2)
        if self._unpadded is not None and x.shape[:-1] == self._unpadded.shape and axis == 2:
            rows = rows[self._unpadded.flatten()]
        self.means.add(unit, rows)
        return x


@torch.no_grad()
def input_means(
    model: nn.Module, sites: Sites, task: Task, batches: Iterable[Batch]
) -> dict[str, Tensor]:
    """`[groups, inputs]` for each weight, with a convolution's padding."""
    tensors = named_tensors(model)
    weights = {name: tensors[name] for name, site in sites.layers.items() if site.calls}
    watcher = _Watcher({name: Product(sites.layers[name].layer, w) for name, w in weights.items()})
    with task.steady(model), Intercepting(weights, watcher):
        for batch in batches:
            task.run(model, batch.cloned())
    return watcher.means.found()


class _Watcher:
    def __init__(self, products: dict[str, Product]) -> None:
        self._products, self.means = products, Means()

    def product(self, name: str, x: Tensor, run: LayerCall) -> Tensor:
        product = self._products[name]
        if product.taps == 1:
            self.means.add(name, product.inputs(x, None, run.geometry))
        elif len(x):  # patches are large, and their mean is the mean sample's
            patches = product.inputs(x.mean(0, keepdim=True), None, run.geometry)
            self.means.add(name, patches, len(x))
        return run(x)

    def recur(self, name: str, driven: Tensor, weight: Tensor, *args: Any) -> list[Tensor]:
        results, first = recur(driven, weight, *args), args[1][0]
        if name:
            read = torch.cat([first[None], results[0][:-1]])
            self.means.add(name, self._products[name].inputs(read))
        return results
