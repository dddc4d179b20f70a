"""A table's columns as records of inputs and outputs, for training and for testing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bayesnas.errors import UserError
from bayesnas.identify.dynamics.settings import Dynamics


@dataclass
class Record:
    """One experiment. The tensors are `[samples, signals]`, and row 0 is the table's `first`."""

    inputs: Tensor
    outputs: Tensor
    input_names: Sequence[str]
    output_names: Sequence[str]
    first: int = 0

    def __len__(self) -> int:
        return len(self.outputs)

    def part(self, start: int, stop: int) -> "Record":
        rows = slice(start, stop)
        names = self.input_names, self.output_names
        return Record(self.inputs[rows], self.outputs[rows], *names, self.first + start)


def split(
    table: Mapping[str, Any], inputs: Sequence[str], outputs: Sequence[str], settings: Dynamics
) -> tuple[list[Record], list[Record]]:
    """The training and the test records. A test record's first `lags` rows only start it."""
    count, lags = settings.records, settings.lags
    if not outputs:
        raise UserError("Name the columns to model, as in 'inputs=[u]' 'outputs=[y]'.")
    if len(inputs) % count or len(outputs) % count:
        raise UserError(
            f"dynamics.records={count} needs as many columns for each record, but there are "
            f"{len(inputs)} inputs and {len(outputs)} outputs."
        )
    records = _records(table, inputs, outputs, count)
    if settings.test_inputs or settings.test_outputs:
        return records, _test_records(table, records[0], settings)
    ends = [len(record) - round(settings.test * len(record)) for record in records]
    pairs = list(zip(records, ends, strict=True))
    tests = [record.part(end - lags, len(record)) for record, end in pairs if end < len(record)]
    return [record.part(0, end) for record, end in pairs], tests


def _test_records(table: Mapping[str, Any], like: Record, settings: Dynamics) -> list[Record]:
    inputs, outputs = settings.test_inputs, settings.test_outputs
    count, left = divmod(len(outputs), len(like.output_names))
    if left or not count or len(inputs) != count * len(like.input_names):
        raise UserError(
            f"dynamics.test_inputs and test_outputs must name {len(like.input_names)} and "
            f"{len(like.output_names)} columns for each test record, as a training record has."
        )
    records = _records(table, inputs, outputs, count)
    for record in records:
        if len(record) <= settings.lags:
            raise UserError(
                f"{record.output_names[0]} has {len(record)} rows, and a simulation takes "
                f"dynamics.lags={settings.lags} to start: lower that, or give more rows."
            )
    return records


def _records(
    table: Mapping[str, Any], inputs: Sequence[str], outputs: Sequence[str], count: int
) -> list[Record]:
    records = []
    for index in range(count):
        own = [
            list(names[index * len(names) // count : (index + 1) * len(names) // count])
            for names in (inputs, outputs)
        ]
        columns = {name: _column(table, name) for name in own[0] + own[1]}
        if len({len(column) for column in columns.values()}) > 1:
            lengths = ", ".join(f"{name} has {len(column)}" for name, column in columns.items())
            raise UserError(f"A record's columns must have equal numbers of rows, but {lengths}.")
        values = torch.stack([columns[name] for name in own[0] + own[1]], 1)
        records.append(Record(values[:, : len(own[0])], values[:, len(own[0]) :], own[0], own[1]))
    return records


def _column(table: Mapping[str, Any], name: str) -> Tensor:
    if name not in table:
        raise UserError(f"There is no column {name}: use some of {', '.join(map(str, table))}.")
    try:
        values = np.array(np.asarray(table[name]), dtype=float)
    except (TypeError, ValueError) as error:
        raise UserError(f"The column {name} does not hold numbers.") from error
    if values.ndim == 0 or values.size != len(values):
        raise UserError(f"The column {name} has shape {values.shape}: give one value a row.")
    if len(bad := np.flatnonzero(~np.isfinite(values))):
        raise UserError(f"The column {name} has no finite value in row {bad[0]}, counting from 0.")
    return torch.from_numpy(values.ravel())
