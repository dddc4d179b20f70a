"""What keeps the comparison with Torch-Pruning fair."""

import math
from itertools import count

import pytest
import torch
from torch import nn

from bayesnas.compress.settings import CompressSettings
from bayesnas.compress.whiten import Whitened
from bayesnas.data.settings import Data
from bayesnas.engine.hardware import Hardware
from bayesnas.graph.cost import count_macs
from bayesnas.models.resnet import BasicBlock
from bayesnas.settings import Budget, Training
from tools.benchmarks import compress as benchmark
from tools.benchmarks.compress_clock import Stopwatch, TimedTrainer
from tools.benchmarks.compress_peer import Peer


class Batches(list):
    batch_size = 8


def network():
    return nn.Sequential(
        nn.Conv2d(1, 8, 3, 2, 1),
        BasicBlock(8, 12, 2, project=True),
        nn.Flatten(),
        nn.Linear(48, 16),
        nn.ReLU(),
        nn.Linear(16, 10),
    )


def batches():
    return Batches((torch.randn(8, 1, 8, 8), torch.randint(10, [8])) for _ in range(10))


@pytest.mark.parametrize(
    ("variant", "whiten"), [(("L2", "uniform"), True), (("Taylor", "global"), False)]
)
def test_the_peer_keeps_each_weights_momentum_through_a_cut(variant, whiten):
    settings = CompressSettings(
        epochs=1, curvature_samples=8, whiten=whiten, budget=Budget(macs=0.5)
    )
    model, data = network(), batches()
    peer = Peer(model, data, settings, Hardware(settings), variant, Stopwatch(float, 1))
    peer.cut(0.9 * count_macs(model, peer.example))
    (descent,) = peer.trainer.stage.descents
    assert isinstance(descent.optimizer, Whitened) == whiten
    descent.load_momenta({name: 2 * x.detach() for name, x in descent.named.items()})

    half = count_macs(model, peer.example) / 2
    peer.cut(half)

    assert count_macs(peer.model, peer.example) <= half
    for name, weight in peer.model.named_parameters():
        assert descent.named[name] is weight and descent.momenta()[name].equal(2 * weight)


@pytest.mark.parametrize(("step_time", "cut_time", "steps"), [(1, 0, 20), (2, 0, 10), (1, 6, 14)])
def test_slow_steps_and_cuts_are_paid_for_in_steps(step_time, cut_time, steps):
    spent, settings = [], Training(epochs=1)
    watch = Stopwatch(lambda: sum(spent), 20)
    trainer = TimedTrainer(network(), batches(), settings, Hardware(settings), watch=watch)
    trainer.train(5, lambda: spent.append(step_time))
    assert watch.elapsed == 10
    spent.append(cut_time)
    with watch.paused():
        spent.append(100)
    trainer.train(None, lambda: spent.append(step_time))
    assert (trainer.taken, trainer.step, watch.elapsed) == (steps, trainer.total, 20)


@pytest.mark.parametrize("best", benchmark.LADDERS["cycles"])
@pytest.mark.parametrize("only_it_fits", [False, True])
def test_tuning_reaches_every_rung(best, only_it_fits):
    def demerit(entry):
        distance = abs(entry.cycles - best)
        return math.inf if distance and only_it_fits else distance

    start = benchmark.Entry(benchmark.OURS, whiten=True, lr=0.1)
    assert benchmark.climbed(start, "cycles", demerit).cycles == best


def test_we_get_half_the_peers_macs_and_tuning_needs_no_test_data(monkeypatch, tmp_path):
    case = benchmark.Case(network, Data("digits"), 2, 20, 0.1, (0.6, 0.3), at_half=True)
    monkeypatch.setitem(benchmark.CASES, "tiny", case)
    monkeypatch.setattr(benchmark, "VARIANTS", [("L2", "uniform")])
    start = benchmark.Entry(benchmark.OURS, whiten=True, lr=case.lr).settings
    monkeypatch.setattr(benchmark, "LADDERS", {name: [value] for name, value in start.items()})
    monkeypatch.setattr(benchmark, "Stopwatch", lambda _, limit: Stopwatch(count().__next__, limit))
    monkeypatch.setattr(benchmark, "MOST_OVERTIME", 2)
    tuned = benchmark.Contest.tuned

    def tuned_blind(contest, *arguments):
        with monkeypatch.context() as patch:
            patch.setattr(contest, "loaders", contest.loaders._replace(test=None))
            return tuned(contest, *arguments)

    monkeypatch.setattr(benchmark.Contest, "tuned", tuned_blind)
    _, large, small = benchmark.run("cpu", "tiny", [0], tmp_path)

    for row in large, small:
        assert 2 * row["our MACs"] <= row["peer MACs"] <= row["budget"]
        assert row["ok"] == (row["our error %"] < row["peer error %"])
    assert small["our steps"] and small["peer steps"] and (tmp_path / "tiny.safetensors").exists()
