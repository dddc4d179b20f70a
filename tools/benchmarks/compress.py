"""Compression against Torch-Pruning, from the same dense weights and with the same epochs.

    python -m tools.benchmarks.compress lenet5 --weights 'runs/lenet5-{seed}/dense.safetensors'

By the first seed's validation loss, at the middle budget and with distillation, the peer gets its
best score and ranking, and each side its best of each of `CHOICES`. We get no more MACs than the
peer has. With distillation we also run `plain`, with the peer's SGD and schedule, and `brief`, with
30% of the steps.
"""

import argparse
import copy
import math
import statistics
import sys
import time
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cache, partial
from unittest import mock

from bayesnas.compress.distil import Distillation
from bayesnas.compress.pipeline import Compression
from bayesnas.compress.settings import CompressSettings
from bayesnas.data.dataset import Augmentation
from bayesnas.data.load import load_dataset
from bayesnas.data.loader import make_loaders
from bayesnas.data.scores import held_out_scores
from bayesnas.data.settings import Data
from bayesnas.engine.hardware import Hardware
from bayesnas.engine.observer import Observer
from bayesnas.engine.trainer import Trainer
from bayesnas.graph.cost import count_macs, count_params
from bayesnas.models.lenet import lenet5
from bayesnas.models.resnet import BasicBlock, resnet18, resnet20
from bayesnas.models.weights import load_weights, read_weights
from bayesnas.runs.memory import reusing_memory
from bayesnas.settings import Budget, Training
from bayesnas.task import Task
from tools.benchmarks.compress_peer import VARIANTS, Peer
from tools.benchmarks.table import report

# The first of each is used until the best is known.
CHOICES = {"lr": (0.05, 0.02, 0.1, 0.2), "finetune": (0.7, 0.5, 0.85), "cycles": (10, 20)}
OURS = ("BayesNAS",)
DISTIL = CompressSettings().distil
BRIEF_SHARE, BRIEF_CYCLES = 0.3, 4


@dataclass(frozen=True)
class Entry:
    variant: tuple[str, ...]
    epochs: float  # a fraction is made up by leaving out samples
    whiten: bool
    lr: float = CHOICES["lr"][0]
    finetune: float = CHOICES["finetune"][0]
    cycles: int = CHOICES["cycles"][0]

    def __str__(self):
        return " ".join([*self.variant, *(f"{name}={getattr(self, name)}" for name in CHOICES)])


@dataclass
class Case:
    build: object
    data: Data
    dense_epochs: int
    epochs: int
    budgets: tuple[float, ...]


def projected_resnet20():
    """Torch-Pruning cannot cut a shortcut that is padded with zeros."""
    model = resnet20()
    model.layer2[0], model.layer3[0] = (BasicBlock(n, 2 * n, 2, project=True) for n in (16, 32))
    return model


SMALL_CIFAR = Data("cifar10", size=16, augment=False)
CASES = {
    "lenet5": Case(lenet5, Data("mnist"), 8, 2, (0.1, 0.05, 0.025)),
    "resnet20": Case(projected_resnet20, SMALL_CIFAR, 4, 1, (0.2, 0.1, 0.05)),
    "resnet18": Case(resnet18, Data("cifar10"), 60, 20, (0.1, 0.05, 0.025)),
}


class Contest:
    def __init__(self, case, device, weights):
        self.case, self.weights = case, weights
        self.hardware = Hardware(Training(device=device))
        self.loaders = make_loaders(load_dataset(case.data), 128, self.hardware)
        self.example = next(iter(self.loaders.train))[0]
        self.dense, self.trial, self._lessons = cache(self._dense), cache(self._trial), {}

    def _dense(self, seed):
        self.hardware.seed(seed)
        model = self.case.build().to(self.hardware.device)
        if self.weights:
            file = self.weights.format(seed=seed)
            load_weights(model, read_weights(file), file)
        else:
            settings = Training(self.case.dense_epochs, lr=0.05, weight_decay=5e-4, seed=seed)
            Trainer(model, self.loaders.train, settings, self.hardware).train()
        return model

    def _trial(self, entry, macs, distil, seed):
        chosen = vars(entry) | {"epochs": math.ceil(entry.epochs)}
        batches = copy.copy(self.loaders.train)
        samples = round(len(batches.targets) * entry.epochs / chosen["epochs"])
        batches.targets = batches.targets[:samples]
        variant = chosen.pop("variant")
        settings = CompressSettings(
            **chosen,
            seed=seed,
            budget=Budget(macs=macs),
            distil=distil,
            multiple=1,
            safeguards=False,  # both sides take the steps that were tuned for them
        )
        arguments = self.dense(seed), batches, settings, self.hardware
        with self._sharing_lessons(seed), reusing_memory():
            began = time.process_time()
            if variant == OURS:
                model = Compression(*arguments).run(Observer()).model
            else:
                model = Peer(*arguments, variant).run()
        outcome = {"seconds": time.process_time() - began, **self.figures(model)}
        shown = f"{outcome['macs']} MACs, validation loss {outcome['validation_loss']:.4f}"
        shown += f", {outcome['seconds']:.1f} CPU seconds"
        print(entry, f"{macs=} {distil=} {seed=}:", shown, file=sys.stderr, flush=True)
        return outcome

    def _sharing_lessons(self, seed):
        """Without augmentation, all trials read the same outputs of the teacher, made untimed."""
        if self.loaders.train.augmentation != Augmentation():
            return nullcontext()
        if seed not in self._lessons:
            dense = self.dense(seed).eval()
            self._lessons[seed] = Distillation(dense, dense, Task(), self.loaders.train, 1)._lessons
        return mock.patch.object(Distillation, "_lessons", self._lessons[seed])

    def figures(self, model):
        sizes = {"macs": count_macs(model, self.example), "params": count_params(model)}
        return sizes | held_out_scores(model, self.loaders)

    def tuned(self, entries, macs, seed):
        """The best of `entries`, improved one setting at a time."""

        def demerit(entry):
            outcome = self.trial(entry, macs, DISTIL, seed)
            return outcome["macs"] > macs, outcome["validation_loss"]

        best = min(entries, key=demerit)
        for name, values in CHOICES.items():
            best = min((replace(best, **{name: value}) for value in values), key=demerit)
        return best


def run(device, name="lenet5", seeds=(0, 1, 2), weights=None):
    case = CASES[name]
    contest = Contest(case, device, weights)
    dense = count_macs(contest.dense(seeds[0]), contest.example)
    budgets = [round(share * dense) for share in case.budgets]
    tuned = partial(contest.tuned, macs=budgets[len(budgets) // 2], seed=seeds[0])
    peer = tuned([Entry(variant, case.epochs, whiten=False) for variant in VARIANTS])
    ours = tuned([Entry(OURS, case.epochs, whiten=True)])
    others = {
        "plain": replace(peer, variant=OURS),
        "brief": replace(ours, epochs=BRIEF_SHARE * case.epochs, cycles=BRIEF_CYCLES),
    }
    dense_figures = _figures("dense", [contest.figures(contest.dense(seed)) for seed in seeds])
    yield dense_figures | {"peer": str(peer), "ours": str(ours)}
    for distil in (DISTIL, 0):
        for macs in budgets:
            theirs = [contest.trial(peer, macs, distil, seed) for seed in seeds]
            row = {"budget": macs, "distil": distil, **_figures("peer", theirs)}
            for side, entry in ({"our": ours} | (others if distil else {})).items():
                outcomes = [
                    contest.trial(entry, min(macs, their["macs"]), distil, seed)
                    for their, seed in zip(theirs, seeds, strict=True)
                ]
                row |= _figures(side, outcomes)
            yield row | {"ok": row["our error %"] < row["peer error %"]}


def _figures(side, outcomes):
    errors = [100 * (1 - outcome["test_accuracy"]) for outcome in outcomes]
    seconds = [outcome["seconds"] for outcome in outcomes if "seconds" in outcome]
    return {
        f"{side} MACs": round(statistics.mean(outcome["macs"] for outcome in outcomes)),
        f"{side} params": round(statistics.mean(outcome["params"] for outcome in outcomes)),
        f"{side} error %": statistics.mean(errors),
        f"{side} seeds": " ".join(f"{error:.2f}" for error in errors),
    } | ({f"{side} CPU s": statistics.mean(seconds)} if seconds else {})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("--weights", help="dense weights, with {seed} in the path; else trained")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--json", action="store_true")
    given = parser.parse_args()
    rows = run(given.device, given.case, given.seeds, given.weights)
    return 0 if report(f"compress {given.case}", rows, given.json) else 1


if __name__ == "__main__":
    sys.exit(main())
