"""The whole curve from one run: `budget.drop` and `sizes`."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn

from bayesnas.compress import Budget, compress
from bayesnas.compress.drop import CLOSE, CLOSE_WITH_TRAINING
from bayesnas.compress.pipeline import Compression
from bayesnas.compress.settings import CompressSettings, Dense
from bayesnas.engine.hardware import Hardware
from bayesnas.engine.workload import Customs
from bayesnas.errors import UserError
from bayesnas.graph.cost import count_macs
from bayesnas.runs import checkpoint
from bayesnas.search.settings import SearchSettings
from tests.commands.cli import command, refusal
from tests.compress.test_pipeline import accuracy
from tests.compress.test_resume import Recorder
from tests.surgery.checks import Wired

QUICK = {"device": "cpu", "curvature_samples": 256, "multiple": 1}


def share(model, result, digits):
    return count_macs(model, digits[1][0]) / result.dense.macs


def small():
    torch.manual_seed(0)
    layers = nn.Linear(64, 24), nn.BatchNorm1d(24), nn.ReLU(), nn.Linear(24, 10)
    return nn.Sequential(nn.Flatten(), *layers)


def test_without_training_a_larger_drop_gives_a_smaller_network(trained, digits):
    dense, found = accuracy(trained, digits[1]), []
    for drop in 0.01, 0.1:
        settings = QUICK | {"budget": Budget(drop=drop), "epochs": 0, "validation": [digits[1]]}
        found.append(result := compress(trained, digits[0], **settings))
        assert result.score == pytest.approx(accuracy(result.model, digits[1]))
        assert result.score >= dense - drop and result.verdict.held_out
    assert found[1].macs < 0.8 * found[0].macs < 0.5 * found[0].dense.macs


@pytest.mark.parametrize("epochs", [0, 1])
def test_the_result_is_close_to_the_smallest_that_passes(epochs, digits):
    """By this score, that has 30% of the MACs."""
    model, images = small(), digits[1][0][:2]
    least = 0.3 * count_macs(model, images)
    result = compress(
        model,
        digits[0][:2],
        budget=Budget(drop=0),
        score=lambda model: min(count_macs(model, images), least),
        **QUICK | {"epochs": epochs, "cycles": 1, "safeguards": False},
    )
    assert least <= result.macs <= least * CLOSE / 0.97


def test_if_everything_passes_the_result_is_the_smallest_network(digits):
    result = compress(small(), digits[0], budget=Budget(drop=1), epochs=0, **QUICK)
    assert result.macs == 1 + 10


@pytest.mark.parametrize("epochs", [0, 1])
def test_if_nothing_passes_the_result_is_the_dense_network(epochs, digits):
    model, images = small().eval(), digits[1][0]
    result = compress(
        model,
        digits[0][:2],
        budget=Budget(drop=0.5),
        score=lambda model: count_macs(model, images[:2]),
        **QUICK | {"epochs": epochs, "cycles": 1, "safeguards": False},
    )
    assert result.macs == result.dense.macs and result.model(images).equal(model(images))
    assert "No smaller network" in str(result.verdict)


class Logging(Recorder):
    def __init__(self, state=None):
        super().__init__(state)
        self.lines = []

    def log(self, line):
        self.lines.append(line)


def test_training_goes_further_and_resumes_from_any_stage(digits, tmp_path):
    lengths = {"epochs": 8, "cycles": 2, "dense": Dense(epochs=3, lr=0.2), "sizes": [0.7]}
    settings = CompressSettings(budget=Budget(drop=0.05), lr=0.05, **lengths, **QUICK)

    def run(observer):
        customs = Customs(validation=[digits[1]])
        job = Compression(small(), digits[0][:5], settings, Hardware(settings), customs)
        return job.run(observer)

    result, states = run(whole := Logging()), []
    assert result.dense.score > 0.7 and result.score >= result.dense.score - 0.05
    for saved in whole.saved:
        (file := tmp_path / str(len(states))).write_bytes(saved)
        states.append(checkpoint.read(file))
    trials = [index for index, state in enumerate(states) if "drop.shares" in state]
    untrained, last = states[trials[0]]["drop.shares"][1], states[-1]["drop.shares"]
    reached = share(result.model, result, digits)
    assert reached < untrained and reached <= CLOSE_WITH_TRAINING * last[[0, 2]].max()

    ends = [index for index in trials if states[index]["step"] == (3 + 8) * 5]
    assert ends[0] + 4 < len(states)
    # In the dense stage and at its end; in a first trial's cycles and at its end; later; last.
    for index in 3, trials[0] - 1, trials[1], ends[0], ends[0] + 4, -1:
        resumed = run(observer := Logging(states[index]))
        assert len(observer.saved) < len(whole.saved)
        for pair in (resumed.model, result.model), (resumed.sizes[0.7], result.sizes[0.7]):
            torch.testing.assert_close(*(model.state_dict() for model in pair), rtol=0, atol=0)


def test_a_drop_is_the_only_budget_and_needs_held_out_data(digits):
    with pytest.raises(UserError, match=r"budget\.drop and budget\.macs"):
        Budget(drop=0.01, macs=0.5)
    with pytest.raises(UserError, match=r"budget\.drop"):
        Budget(drop=-0.01)
    with pytest.raises(UserError, match="lambda and a budget"):
        CompressSettings(budget=Budget(drop=0), lambda_=0.1)
    with pytest.raises(UserError, match="is for compress"):
        SearchSettings(budget=Budget(drop=0.01))
    images, labels = digits[0][0]
    with pytest.raises(UserError, match="held-out data: give validation"):
        compress(small(), [(images[:10], labels[:10])], budget=Budget(drop=0.01), **QUICK)


def test_the_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    line = "compress model=tests.compress.own:network dataset=digits budget.drop=0.03 epochs=0 "
    arguments = (line + "dense.epochs=4 calibration=0 out=run").split()
    assert "held-out data" in refusal(capsys, *arguments, "dataset.validation=0")
    assert command(*arguments) == 0
    result = json.loads(Path("run/result.json").read_text())
    assert result["macs"] < result["dense"]["macs"]
    assert result["validation_accuracy"] >= result["dense"]["validation_accuracy"] - 0.03 > 0.5


@pytest.mark.parametrize("epochs", [0, 1])
def test_sizes_above_and_below_the_budget_are_repaired_networks(epochs, trained, digits):
    settings = QUICK | {"epochs": epochs, "cycles": 2, "sizes": [0.9, 0.6, 0.3, 1e-6]}
    result = compress(trained, digits[0], budget=Budget(macs=0.45), **settings)
    assert result.sizes.keys() == {0.9, 0.6, 0.3}
    for size, model in result.sizes.items():
        assert 0.97 * size <= share(model, result, digits) <= size
        assert accuracy(model, digits[1]) > accuracy(trained, digits[1]) - 0.03


def test_a_model_whose_only_units_are_branches():
    def block(gain):
        return Wired(lambda m, x: x + gain * m.layer(x), layer=nn.Conv1d(4, 4, 3, padding=1))

    torch.manual_seed(0)
    model, inputs = nn.Sequential(block(1), block(1e-3), block(1)), torch.randn(64, 4, 8)
    batches = [(inputs, model(inputs).detach())]
    result = compress(model, batches, budget=Budget(macs=0.67), loss="mse", epochs=0, **QUICK)
    assert result.widths == {"0.layer": 4, "1.layer": 0, "2.layer": 4}
