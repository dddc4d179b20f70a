"""Runs a command under torchrun, and has each rank save what it ended with and what it measured."""

import atexit
import os
import runpy
import sys
from pathlib import Path
from unittest import mock

import torch
from torch import distributed

from bayesnas.curvature import gate_curvature
from bayesnas.engine.rounds import Calibration
from bayesnas.engine.trainer import Trainer

PARTS = {"search": "search.candidates", "train": "search.candidates", "compress": "compress.parts"}


def fail_if_still_connected():
    """Registered first, so it runs after the package's own handlers."""
    if distributed.is_initialized():
        os._exit(3)


def main():
    atexit.register(fail_if_still_connected)
    records, name = Path(sys.argv.pop(1)), sys.argv.pop(1)
    alone, reduced, trainers = [], [], []
    measure, begin = Calibration.curvature, Trainer.begin

    def also_on_every_ranks_samples(model, batches, *args, **options):
        shares = [None] * distributed.get_world_size()
        distributed.all_gather_object(shares, list(batches))
        assert not torch.equal(shares[0][0].args[0], shares[1][0].args[0])
        everything = [batch for share in shares for batch in share]
        alone.extend(gate_curvature(model, everything, *args, **options).values())
        return gate_curvature(model, batches, *args, **options)

    def recorded_measure(*args):
        reduced.append(measure(*args))
        return reduced[-1]

    def recorded_begin(trainer, *args):
        trainers.append(trainer)
        begin(trainer, *args)

    with (
        mock.patch(f"bayesnas.{PARTS[name]}.gate_curvature", also_on_every_ranks_samples),
        mock.patch.object(Calibration, "curvature", recorded_measure),
        mock.patch.object(Trainer, "begin", recorded_begin),
    ):
        runpy.run_module(f"bayesnas.{name}", run_name="__main__")
    last = trainers[-1]
    record = {"network": last.model.state_dict(), "alone": alone, "reduced": reduced}
    torch.save(record, records / f"{last.hardware.rank}.pt")


if __name__ == "__main__":
    main()
