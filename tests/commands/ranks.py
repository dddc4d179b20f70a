"""Runs a command under torchrun, and has each rank save what it ended with and what it measured."""

import atexit
import os
import runpy
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch
from torch import distributed

from bayesnas.curvature import gate_curvature
from bayesnas.engine.rounds import Calibration
from bayesnas.engine.trainer import Trainer
from bayesnas.surgery.survey import Surveyor


def fail_if_still_connected():
    """Registered first, so it runs after the package's own handlers."""
    if distributed.is_initialized():
        os._exit(3)


def of_all_ranks(batches):
    shares = [None] * distributed.get_world_size()
    distributed.all_gather_object(shares, batches)
    assert not torch.equal(shares[0][0].args[0], shares[1][0].args[0])
    return [batch for share in shares for batch in share]


def mean_squares(repair):
    """Of all that the layers read."""
    parts = [
        block.deviation.square() + repair.means[name][:, block.span].square()
        for name, blocks in repair.inputs.items()
        for block in blocks
    ]
    return torch.cat([part.flatten() for part in parts])


def main():
    atexit.register(fail_if_still_connected)
    records, name = Path(sys.argv.pop(1)), sys.argv.pop(1)
    alone, reduced, trainers = [], [], []
    measure, begin, survey = Calibration.curvature, Trainer.begin, Surveyor.__call__

    def also_on_every_ranks_samples(model, batches, *args, **options):
        everything = of_all_ranks(list(batches))
        alone.extend(gate_curvature(model, everything, *args, **options).values())
        return gate_curvature(model, batches, *args, **options)

    def recorded_survey(surveyor, network, batches, samples, trials):
        lone = replace(surveyor, average=lambda tensors: None, ranks=1)
        everything = of_all_ranks(batches := list(batches))
        alone.append(mean_squares(survey(lone, network, everything, samples, trials).repair))
        found = survey(surveyor, network, batches, samples, trials)
        reduced.append(mean_squares(found.repair))
        return found

    def recorded_measure(*args):
        reduced.append(measure(*args))
        return reduced[-1]

    def recorded_begin(trainer, *args):
        trainers.append(trainer)
        begin(trainer, *args)

    with (
        mock.patch("bayesnas.search.candidates.gate_curvature", also_on_every_ranks_samples),
        mock.patch("bayesnas.curvature.kronecker.ENOUGH_ROWS", 10**9),  # so none are left to chance
        mock.patch.object(Surveyor, "__call__", recorded_survey),
        mock.patch.object(Calibration, "curvature", recorded_measure),
        mock.patch.object(Trainer, "begin", recorded_begin),
    ):
        runpy.run_module(f"bayesnas.{name}", run_name="__main__")
    last = trainers[-1]
    record = {"network": last.model.state_dict(), "alone": alone, "reduced": reduced}
    torch.save(record, records / f"{last.hardware.rank}.pt")


if __name__ == "__main__":
    main()
