"""The means and covariances of what each layer reads, streamed over calibration batches."""

from collections.abc import Sequence
from functools import partial
from math import ceil
from typing import Any

import torch
from torch import Tensor, nn

from bayesnas.graph.nodes import arguments, op_name
from bayesnas.graph.recurrent_steps import recur
from bayesnas.modules import named_tensors
from bayesnas.surgery.coupling import Coupling
from bayesnas.surgery.intercept import Intercepting, changing_outputs
from bayesnas.surgery.sites import LayerSite, Sites
from bayesnas.task import Batch, Task

# The work of a regression grows with the cube of these two.
MOST_CHANNELS = 4096
MOST_PATCH_VALUES = 1024
ENOUGH_ROWS = 8192  # and at least so many for each value in a row:
ROWS_A_VALUE = 8
LEAST_SAMPLES = 16


class InputMoments:
    """Of one weight's inputs. `mean` is `[channels, kernel]`, padding included.

    A narrow convolution's rows are patches, so a channel's neighbours help to explain it. For other
    layers a channel has one tap, and only the same position helps. Grouped and very wide layers
    get no `gram`.
    """

    def __init__(self, site: LayerSite, weight: Tensor, batches: int, covariances: bool) -> None:
        self._site, self._calls = site, batches * len(site.calls)
        self._covariances, self._kernel = covariances, weight.shape[2:]
        name, values = op_name(site.layer.node), len(site.units) * self._kernel.numel()
        narrow = not name.startswith("conv_transpose") and values <= MOST_PATCH_VALUES
        self.taps = self._kernel.numel() if narrow else 1
        self._total: Any = 0
        self._count = self.rows = 0
        self._centre: Tensor | None = None
        self._sum: Any = 0
        self._gram: Any = 0

    @property
    def mean(self) -> Tensor | None:
        return self._total / self._count if self._count else None

    def centred(self) -> tuple[Tensor, Tensor]:
        """The mean and the covariance of the rows."""
        offset = self._sum.double() / self.rows
        return self._centre + offset, self._gram.double() / self.rows - offset[:, None] * offset

    def add(self, x: Tensor, unpadded: Tensor | None) -> None:
        x, site = x.to(torch.promote_types(x.dtype, torch.float32)), self._site
        if self._kernel:
            planes = self._planes(x.mean(0, keepdim=True))[0]
            weight, mean = len(x) * planes.shape[2], planes.mean(2)
        else:
            x = _unpadded_rows(x.movedim(site.axis, -1), unpadded, site)
            weight, mean = len(x), x.mean(0)[:, None]
        if not weight:
            return
        self._total, self._count = self._total + weight * mean, self._count + weight
        if self._covariances and len(mean) == len(site.units) <= MOST_CHANNELS:
            self._add_rows(self._some_rows(x, weight // len(x)))

    def _some_rows(self, x: Tensor, positions: int) -> Tensor:
        wanted = ceil(max(ENOUGH_ROWS, ROWS_A_VALUE * len(self._site.units)) / self._calls)
        if self.taps > 1:
            x = x[: ceil(max(LEAST_SAMPLES / self._calls, wanted / positions))]
            x = self._planes(x).flatten(1, 2)
        if self._kernel:
            x = x.flatten(2).transpose(1, 2)
            return x[:, :: max(1, len(x) * x.shape[1] // wanted) | 1].flatten(0, 1)
        return x[:: max(1, len(x) // wanted) | 1]

    def _add_rows(self, rows: Tensor) -> None:
        if self._centre is None:  # about the first rows' mean, so that float32 does not cancel
            self._centre = rows.mean(0)
        rows = rows - self._centre
        self._sum, self._gram = self._sum + rows.sum(0), self._gram + rows.t() @ rows
        self.rows += len(rows)

    def _planes(self, x: Tensor) -> Tensor:
        """`[samples, channels, kernel, positions]`, from the operator with one-hot filters."""
        node, taps = self._site.layer.node, self._kernel.numel()
        filters = torch.eye(taps).to(x).view(taps, 1, *self._kernel)
        filters = filters.transpose(0, 1) if self._site.layer.weight_in_axis == 0 else filters
        options = [1 if place == 6 else given for place, given in enumerate(arguments(node))][3:]
        planes = node.target(x.reshape(-1, 1, *x.shape[2:]), filters, None, *options)  # type: ignore[operator]
        return planes.reshape(*x.shape[:2], taps, -1)


def _unpadded_rows(x: Tensor, unpadded: Tensor | None, site: LayerSite) -> Tensor:
    """`x` has its channels last."""
    rows = x.reshape(-1, x.shape[-1])
    if unpadded is None or unpadded.numel() != len(rows):
        return rows
    time_first = site.layout is not None and (site.layout.axis == 1 or site.layout.run == 1)
    return rows[(unpadded.t() if time_first else unpadded).flatten()]


class Moments:
    """`layers` are by weight. `branches` has the mean output of each, by unit."""

    @torch.no_grad()
    def __init__(
        self,
        model: nn.Module,
        coupling: Coupling,
        sites: Sites,
        task: Task,
        batches: Sequence[Batch],
        covariances: bool,
    ) -> None:
        tensors = named_tensors(model)
        weights = {name: tensors[name] for name, site in sites.layers.items() if site.calls}
        self.layers = {
            name: InputMoments(sites.layers[name], weight, len(batches), covariances)
            for name, weight in weights.items()
        }
        self._sums: dict[int, tuple[Any, int]] = {}
        self._unpadded: Tensor | None = None
        branches = coupling.branches
        outputs = {
            branches[unit].path: partial(self._add_branch, unit, branches[unit].channel_axis)
            for unit in sites.branches
        }
        with task.steady(model), changing_outputs(model, outputs), Intercepting(weights, self):
            for batch in filter(lambda batch: batch.samples, map(task.without_ignored, batches)):
                self._unpadded = task.unpadded(batch)
                task.run(model, batch.cloned())
        self.branches = {unit: total / count for unit, (total, count) in self._sums.items()}

    def read(self, name: str, x: Tensor) -> Tensor:
        self.layers[name].add(x, self._unpadded)
        return x

    def recur(self, name: str, driven: Tensor, weight: Tensor, *args: Any) -> list[Tensor]:
        results, first = recur(driven, weight, *args), args[1][0]
        if name:
            self.read(name, torch.cat([first[None], results[0][:-1]]))
        return results

    def _add_branch(self, unit: int, axis: int | None, x: Tensor) -> Tensor:
        rows = x.reshape(-1, 1) if axis is None else x.movedim(axis, -1).flatten(0, -2)
        if self._unpadded is not None and x.shape[:-1] == self._unpadded.shape and axis == 2:
            rows = rows[self._unpadded.flatten()]
        total, count = self._sums.get(unit, (0, 0))
        self._sums[unit] = total + rows.sum(0), count + len(rows)
        return x
