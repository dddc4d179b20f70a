"""The training records, standardised, and the stretches of them that each network sees."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from bayesnas.errors import UserError
from bayesnas.identify.dynamics.records import Record

Span = tuple[int, int]  # the rows to simulate; the `lags` before them start the simulation

MARGIN = 2  # a simulation may leave the data's range by this many times its width
STUCK_SHARE, LEAST_STUCK = 0.01, 5
LEAST_BLOCK, MOST_BLOCK = 5, 2000  # rows that a held-out block is scored on


@dataclass
class Runs:
    """Simulations, as `[networks, runs, time, signals]`. `mask` is 0 past the end of a run."""

    inputs: Tensor
    start: Tensor
    targets: Tensor
    mask: Tensor

    def errors(self, outputs: Tensor) -> Tensor:
        return (self.targets - outputs) * self.mask

    def mean(self, values: Tensor) -> Tensor:
        """Over the steps, as `[networks, outputs]`."""
        return (values * self.mask).sum((1, 2)) / self.mask.sum((1, 2))

    def of(self, networks: Tensor) -> "Runs":
        return Runs(*(tensor[networks] for tensor in vars(self).values()))


class Scale:
    def __init__(self, values: Tensor) -> None:
        self.mean = values.mean(0)
        deviation = (values - self.mean).square().mean(0).sqrt()
        self.deviation = deviation.where((values != values[0]).any(0), 1)

    def standard(self, values: Tensor) -> Tensor:
        return (values - self.mean) / self.deviation

    def restored(self, values: Tensor) -> Tensor:
        return values * self.deviation + self.mean


class Series:
    """The records lie end to end. Fold `k` holds out block `k` of every record."""

    def __init__(self, records: Sequence[Record], lags: int, folds: int) -> None:
        for record in records:
            if len(record) < (least := 3 * lags + folds * LEAST_BLOCK):
                raise UserError(
                    f"{record.output_names[0]} has {len(record)} rows to train on, and "
                    f"dynamics.lags={lags} with {folds} held-out blocks needs {least}: "
                    "lower the lags, or raise dataset.validation."
                )
        inputs = torch.cat([record.inputs for record in records])
        outputs = torch.cat([record.outputs for record in records])
        for name, values in zip(records[0].output_names, outputs.T, strict=True):
            if values.min() == values.max():
                raise UserError(f"The output {name} is constant in the training rows.")
        self.lags, self.folds = lags, folds
        self.input_scale, self.output_scale = Scale(inputs), Scale(outputs)
        self.inputs = self.input_scale.standard(inputs)
        self.outputs = self.output_scale.standard(outputs)
        self.held: list[list[Span]] = [[] for _ in range(folds)]
        self._trained: list[list[Span]] = [[] for _ in range(folds)]
        for first, end in pairwise([0, *accumulate(map(len, records))]):
            for fold, (start, stop) in enumerate(_divided((first + lags, end), folds)):
                self.held[fold].append((start, min(stop, start + MOST_BLOCK)))
                # No held-out output starts a training run either.
                around = (first + lags, start), (stop + lags, end)
                self._trained[fold] += [span for span in around if span[0] < span[1]]

    def training(self, horizon: int, most_rows: int) -> Runs:
        """For each fold, runs of up to `horizon` steps. A long record gives a random choice."""
        folds = []
        for spans in self._trained:
            horizon = min(horizon, most_rows)
            runs = [run for a, b in spans for run in _divided((a, b), -((a - b) // horizon))]
            if sum(b - a for a, b in spans) > most_rows:
                runs = [runs[i] for i in torch.randperm(len(runs))[: most_rows // horizon]]
            folds.append(runs)
        return self.runs(folds)

    def runs(self, folds: Sequence[Sequence[Span]]) -> Runs:
        most, empty = max(map(len, folds)), (self.lags, self.lags)
        spans = torch.tensor([[*own, *[empty] * (most - len(own))] for own in folds])
        starts, stops = spans[..., :1], spans[..., 1:]
        rows = starts + torch.arange(-self.lags, int((stops - starts).max()))
        mask = (rows < stops)[:, :, self.lags :, None].double()
        rows = rows.minimum(stops - 1)
        start, targets = self.outputs[rows].tensor_split([self.lags], 2)
        return Runs(self.inputs[rows], start, targets, mask)

    def saturated(self) -> Tensor:
        """`[2, outputs]`: whether an output sticks at its least or greatest value, as a full tank
        or a clipped sensor does. A system at rest does not count: the inputs must be changing.
        """
        driven = (self.inputs.diff(dim=0) != 0).any(1, keepdim=True)
        at_end = self.outputs == torch.stack(self.outputs.aminmax(dim=0))[:, None]
        stuck = (at_end[:, 1:] & at_end[:, :-1] & driven).sum(1)
        return stuck >= max(LEAST_STUCK, STUCK_SHARE * len(self.outputs))

    def limits(self, saturated: Tensor) -> tuple[Tensor, Tensor]:
        """Bounds on a simulation, which also keep an unstable one finite."""
        least, most = self.outputs.aminmax(dim=0)
        below, above = MARGIN * (most - least) * ~saturated
        return least - below, most + above


def _divided(span: Span, parts: int) -> list[Span]:
    start, stop = span
    return list(pairwise(start + (stop - start) * part // parts for part in range(parts + 1)))
