"""Compression against Torch-Pruning, from the same dense weights and in the same time.

    OMP_NUM_THREADS=1 python -m tools.benchmarks.compress lenet5 --weights runs/torch-pruning

Each side is tuned by its validation loss at the middle budget, on a seed that is not reported. It
gets the better optimiser and its best of each of `LADDERS`; the peer also its best score and
ranking. Where a case has a shortlist, each side gets its best entry of that, unless `--tune` is
given. We get no more MACs than the peer ends with, or half as many.
"""

import argparse
import math
import statistics
import sys
import time
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from functools import cache, cached_property, partial
from pathlib import Path
from unittest import mock

from torch import nn

from bayesnas.compress.distil import Distillation
from bayesnas.compress.pipeline import Compression
from bayesnas.compress.settings import CompressSettings
from bayesnas.data.dataset import Augmentation
from bayesnas.data.load import load_dataset
from bayesnas.data.loader import make_loaders
from bayesnas.data.scores import score
from bayesnas.data.settings import Data
from bayesnas.engine.hardware import Hardware
from bayesnas.engine.observer import Observer
from bayesnas.engine.trainer import Trainer
from bayesnas.errors import UserError
from bayesnas.graph.cost import count_macs, count_params
from bayesnas.models.lenet import lenet5
from bayesnas.models.resnet import BasicBlock, resnet18, resnet20
from bayesnas.models.weights import load_weights, read_weights, weights_file
from bayesnas.runs.memory import reusing_memory
from bayesnas.settings import Budget, Training
from bayesnas.task import Task
from tools.benchmarks.compress_clock import Stopwatch, TimedTrainer
from tools.benchmarks.compress_peer import VARIANTS, Peer
from tools.benchmarks.table import report

LADDERS = {
    "lr": (0.006, 0.012, 0.025, 0.05, 0.1, 0.2, 0.4, 0.8),
    "cycles": (1, 2, 4, 8, 16),
    "finetune": (0.3, 0.5, 0.7, 0.85, 1.0),
    "curvature_samples": (128, 256, 512, 1024),
}
OURS = ("BayesNAS",)
TUNING_SEED = 100
MOST_OVERTIME = 1.03  # the last step and handing back the model come after the time is up


@dataclass(frozen=True)
class Entry:
    variant: tuple[str, ...]
    whiten: bool
    lr: float
    cycles: int = 2
    finetune: float = 0.85
    curvature_samples: int = 256

    @property
    def settings(self):
        return {name: value for name, value in asdict(self).items() if name != "variant"}

    def __str__(self):
        return " ".join([*self.variant, *(f"{name}={x}" for name, x in self.settings.items())])


@dataclass
class Case:
    build: object
    data: Data
    dense_epochs: int
    seconds: float
    lr: float  # where tuning starts
    budgets: tuple[float, ...]
    at_half: bool = False  # whether we are to match the peer with half its MACs
    epochs: int = 1  # about what fits the time; it sets the reach of whitened steps
    shortlist: tuple[Entry, ...] = ()


@dataclass
class Outcome:
    model: nn.Module
    macs: int
    validation_loss: float
    seconds: float = 0.0
    steps: int = 0


def projected_resnet20():
    """Torch-Pruning cannot cut a shortcut that is padded with zeros."""
    model = resnet20()
    model.layer2[0], model.layer3[0] = (BasicBlock(n, 2 * n, 2, project=True) for n in (16, 32))
    return model


# One trial of a global ranking can be lucky, and would then leave the peer with a poor entry.
RESNET20_SHORTLIST = (
    Entry(("L2", "uniform"), whiten=True, lr=0.05, cycles=1),
    Entry(("L2", "uniform"), whiten=True, lr=0.05, cycles=4),
    Entry(OURS, whiten=True, lr=0.05, cycles=1),
)
SMALL_CIFAR = Data("cifar10", validation=0.1, size=16, augment=False)
CASES = {
    "lenet5": Case(lenet5, Data("mnist", validation=0.1), 6, 4, 0.05, (0.1, 0.05, 0.025)),
    "resnet20": Case(
        projected_resnet20,
        SMALL_CIFAR,
        4,
        10,
        0.05,
        (0.2, 0.1),
        at_half=True,
        shortlist=RESNET20_SHORTLIST,
    ),
    "resnet18": Case(resnet18, Data("cifar10"), 60, 120, 0.05, (0.1, 0.05, 0.025), epochs=20),
}


class Contest:
    def __init__(self, case, device, weights=None):
        """The dense network is trained unless the file `weights` has it."""
        self.case, self.weights = case, weights
        self.hardware = Hardware(Training(device=device))
        self.loaders = make_loaders(load_dataset(case.data), 128, self.hardware)
        self.example = next(iter(self.loaders.train))[0]
        self.now = time.process_time if device == "cpu" else time.perf_counter
        self.trial = cache(self._trial)

    @cached_property
    def dense(self):
        self.hardware.seed(0)
        model, file = self.case.build().to(self.hardware.device), self.weights
        if file and file.exists():
            load_weights(model, read_weights(file), file)
        else:
            settings = Training(self.case.dense_epochs, lr=0.05, weight_decay=5e-4, seed=0)
            Trainer(model, self.loaders.train, settings, self.hardware).train()
            if file:
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(weights_file(model.state_dict()))
        self.hardware.place(model)
        return model.eval()

    def compressed(self, entry, macs, seed, seconds):
        """The model, and the trainer that made it."""
        settings = CompressSettings(
            **entry.settings,
            epochs=self.case.epochs,
            seed=seed,
            budget=Budget(macs=macs),
            multiple=1,
            safeguards=False,  # both sides take the steps that were tuned for them
        )
        arguments = self.dense, self.loaders.train, settings, self.hardware
        with self._sharing_lessons, reusing_memory():
            watch = Stopwatch(self.now, seconds)
            if entry.variant != OURS:
                peer = Peer(*arguments, entry.variant, watch)
                return peer.run(), peer.trainer
            timed = partial(TimedTrainer, watch=watch)
            with mock.patch("bayesnas.compress.reduction.Trainer", timed):
                ours = Compression(*arguments)
                return ours.run(Observer()).model, ours.trainer

    def _trial(self, entry, macs, seed):
        model, trainer = self.compressed(entry, macs, seed, self.case.seconds)
        seconds = trainer.watch.elapsed
        outcome = replace(self.outcome(model), seconds=seconds, steps=trainer.taken)
        shown = f"{outcome.macs} MACs, validation loss {outcome.validation_loss:.4f}"
        shown += f", {outcome.steps} steps, {seconds:.2f} s"
        print(entry, f"{macs=} {seed=}:", shown, file=sys.stderr, flush=True)
        return outcome

    @cached_property
    def _sharing_lessons(self):
        """Without augmentation, all trials read the same outputs of the teacher, made untimed."""
        if self.loaders.train.augmentation != Augmentation():
            return nullcontext()
        lessons = Distillation(self.dense, self.dense, Task(), self.loaders.train, 1)._lessons
        return mock.patch.object(Distillation, "_lessons", lessons)

    def outcome(self, model):
        self.hardware.place(model)
        loss = score(model, self.loaders.validation)["loss"]
        return Outcome(model, count_macs(model, self.example), loss)

    def tuned(self, variants, macs, shortlist=()):
        """The best entry that is found by changing one setting at a time."""

        @cache
        def demerit(entry):
            try:
                outcome = self.trial(entry, macs, TUNING_SEED)
            except UserError as error:  # it diverged
                print(entry, error, file=sys.stderr)
                return math.inf
            fits = outcome.macs <= macs and outcome.seconds <= MOST_OVERTIME * self.case.seconds
            return outcome.validation_loss if fits else math.inf

        start = Entry(variants[0], whiten=True, lr=self.case.lr)
        self.compressed(replace(start, cycles=1), macs, TUNING_SEED, 0)  # lazy imports are untimed
        if listed := [entry for entry in shortlist if entry.variant in variants]:
            return min(listed, key=demerit) if len(listed) > 1 else listed[0]
        best = min((replace(start, variant=variant) for variant in variants), key=demerit)
        optimisers = (replace(best, whiten=whiten) for whiten in (True, False))
        best = min((climbed(entry, "lr", demerit) for entry in optimisers), key=demerit)
        best = climbed(best, "cycles", demerit)
        best = climbed(best, "finetune", demerit) if best.cycles > 1 else best
        reads_samples = "L2" not in best.variant
        return climbed(best, "curvature_samples", demerit) if reads_samples else best

    def figures(self, side, outcomes):
        errors = [100 * (1 - score(x.model, self.loaders.test)["accuracy"]) for x in outcomes]
        figures = {
            "MACs": round(statistics.mean(x.macs for x in outcomes)),
            "params": round(statistics.mean(count_params(x.model) for x in outcomes)),
            "error %": statistics.mean(errors),
            "seeds": " ".join(f"{error:.2f}" for error in errors),
        }
        if outcomes[0].seconds:
            figures["steps"] = round(statistics.mean(x.steps for x in outcomes))
            figures["seconds"] = statistics.mean(x.seconds for x in outcomes)
        return {f"{side} {name}": value for name, value in figures.items()}


def climbed(entry, name, demerit):
    """Goes up the ladder of one setting while that helps, and else down."""
    ladder = LADDERS[name]
    start, best = ladder.index(getattr(entry, name)), entry
    for values in ladder[start + 1 :], ladder[:start][::-1]:
        for value in values:
            other = replace(entry, **{name: value})
            if demerit(other) >= demerit(best) and demerit(best) < math.inf:
                break
            best = min(best, other, key=demerit)
        if best != entry:
            break
    return best


def run(device, name="lenet5", seeds=(0, 1, 2), weights=None, tune=False):
    case = CASES[name]
    contest = Contest(case, device, weights and Path(weights, f"{name}.safetensors"))
    dense = contest.outcome(contest.dense)
    budgets = [round(share * dense.macs) for share in case.budgets]
    middle, shortlist = budgets[len(budgets) // 2], () if tune else case.shortlist
    peer, ours = (contest.tuned(side, middle, shortlist) for side in (VARIANTS, [OURS]))
    yield contest.figures("dense", [dense]) | {"peer": str(peer), "ours": str(ours)}
    for macs in budgets:
        theirs, own = [], []
        for seed in seeds:  # in turns, so that a busy machine slows both alike
            theirs.append(their := contest.trial(peer, macs, seed))
            own.append(contest.trial(ours, min(macs, their.macs) // (1 + case.at_half), seed))
        row = {"budget": macs} | contest.figures("peer", theirs) | contest.figures("our", own)
        in_time = row["our seconds"] <= MOST_OVERTIME * case.seconds
        yield row | {"ok": in_time and row["our error %"] < row["peer error %"]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("--weights", help="a folder that keeps the dense weights between runs")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--tune", action="store_true", help="ignore the shortlist")
    parser.add_argument("--json", action="store_true")
    given = parser.parse_args()
    rows = run(given.device, given.case, given.seeds, given.weights, given.tune)
    return 0 if report(f"compress {given.case}", rows, given.json) else 1


if __name__ == "__main__":
    sys.exit(main())
