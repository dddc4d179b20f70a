"""How long a compression trains and measures where its settings leave that open."""

from dataclasses import replace
from math import ceil, log

import torch

from bayesnas.bayes.budget import resolve
from bayesnas.compress.settings import DEFAULT_MACS, CompressSettings
from bayesnas.engine.descent import trainable
from bayesnas.engine.length import usual_epochs
from bayesnas.engine.workload import Workload
from bayesnas.surgery.prunable import Prunable

USUAL_EPOCHS, LEAST_STEPS = 10, 300
# With training, measuring is kept to a small part of the run, and a mild cut is made at once.
MOST_CYCLES, TRAINED_A_CYCLE, FACTOR_A_FURTHER_CYCLE = 10, 16_384, 2**0.5
SAMPLES_WITH_TRAINING, TRAINED_A_SAMPLE = (256, 512), 32
# Without training, one measurement serves a cut by this factor as well as several do.
FACTOR_A_CYCLE = 4
TIMED_CYCLES = 4  # a latency is only estimated until the cut has been made
# The repair is then all there is, so it gets more samples, as far as these MACs allow.
LEAST_SAMPLES, MOST_SAMPLES, MEASURING_MACS = 128, 2048, 1e13


def with_lengths(settings: CompressSettings, network: Prunable, work: Workload) -> CompressSettings:
    macs, batches = float(network.macs(network.keep)), len(work.batches)
    usual = usual_epochs(USUAL_EPOCHS, LEAST_STEPS, batches, macs * work.example.samples)
    epochs = usual if settings.epochs is None else settings.epochs
    dense = (epochs or usual) if settings.dense.epochs is None else settings.dense.epochs
    if not trainable(network.model):
        epochs = dense = 0
    if epochs:
        trained, (fewest, most) = epochs * batches * work.example.samples, SAMPLES_WITH_TRAINING
        cycles = settings.cycles or _cycles_with_training(settings, network, trained)
        samples = min(max(trained // TRAINED_A_SAMPLE, fewest), most)
        # Under a budget, small cuts are better than one large one even with no step between them.
        if not (settings.safeguards and settings.lambda_ is None):
            cycles = min(cycles, round((1 - settings.finetune) * epochs * batches) or 1)
    else:
        cycles = settings.cycles or _cycles_without_training(settings, network)
        samples = int(min(max(MEASURING_MACS / max(macs, 1), LEAST_SAMPLES), MOST_SAMPLES))
    return replace(
        settings,
        epochs=epochs,
        cycles=cycles,
        curvature_samples=settings.curvature_samples or samples,
        dense=replace(settings.dense, epochs=dense),
    )


def _cycles_with_training(settings: CompressSettings, network: Prunable, trained: int) -> int:
    if settings.lambda_ is not None:
        return MOST_CYCLES
    useful = 1 + _cuts(_factor(settings, network) / FACTOR_A_CYCLE, FACTOR_A_FURTHER_CYCLE)
    affordable = min(useful, trained // TRAINED_A_CYCLE, MOST_CYCLES)
    return max(affordable, _cycles_without_training(settings, network))


def _cycles_without_training(settings: CompressSettings, network: Prunable) -> int:
    least = 1 if settings.budget.latency is None else TIMED_CYCLES
    return max(least, _cuts(_factor(settings, network), FACTOR_A_CYCLE))


def _factor(settings: CompressSettings, network: Prunable) -> float:
    """The most that a counted size must fall by."""
    factors, everything = [1.0], torch.ones_like(network.keep)
    for name, budget in (settings.budget.sizes() or {"macs": DEFAULT_MACS}).items():
        if name != "latency":
            dense = float(getattr(network, name)(everything))
            factors.append(dense / resolve(budget, dense))
    return max(factors)


def _cuts(factor: float, each: float) -> int:
    return ceil(log(max(factor, 1), each) - 1e-9)
