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
USUAL_CYCLES, USUAL_SAMPLES = 10, 512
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
        cycles, samples = settings.cycles or USUAL_CYCLES, USUAL_SAMPLES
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


def _cycles_without_training(settings: CompressSettings, network: Prunable) -> int:
    counts, everything = [1], torch.ones_like(network.keep)
    for name, budget in (settings.budget.sizes() or {"macs": DEFAULT_MACS}).items():
        if name == "latency":
            counts.append(TIMED_CYCLES)
        else:
            dense = float(getattr(network, name)(everything))
            counts.append(ceil(log(max(dense / resolve(budget, dense), 1), FACTOR_A_CYCLE) - 1e-9))
    return max(counts)
