import copy
import time

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import bayesnas
from bayesnas.deploy.capture import capture
from bayesnas.engine.hardware import Hardware
from bayesnas.engine.workload import Customs
from bayesnas.errors import UserError
from bayesnas.graph.cost import count_macs, count_params
from bayesnas.search import Budget, Choice, Network, search
from bayesnas.search.pipeline import Search
from bayesnas.search.settings import SearchSettings
from tools.benchmarks import made_up_tasks


def convs(width=8):
    return {f"k{k}": nn.Conv1d(width, width, k, padding=k // 2) for k in (1, 3, 9)}


class Signals(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.stem, self.head = nn.Conv1d(2, 8, 1), nn.Conv1d(8, 1, 1)
        self.blocks = nn.ModuleList(Choice(convs(), **options) for _ in range(3))

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = x + block(x)
        return self.head(x)


@pytest.fixture(scope="module")
def delayed():
    """The target is the input four steps earlier."""
    inputs = torch.randn(24, 32, 2, 16, generator=torch.Generator().manual_seed(0))
    return [(x, nn.functional.pad(x[:, :1], (4, -4))) for x in inputs]


def run(model, batches, **options):
    return search(model, batches, loss="mse", lr=0.02, clip=1.0, cycles=4, **options)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("task", made_up_tasks.TASKS)
def test_the_operation_that_a_task_needs_is_found(task):
    assert made_up_tasks.found(task, seed=0) == [task]


def test_clear_evidence_outweighs_the_odds_for_a_large_candidate():
    torch.manual_seed(0)
    inputs = torch.randn(16, 32, 3, 12, 12)
    batches = [(x, made_up_tasks.local_maxima(x) - 1.4) for x in inputs]
    found = search(made_up_tasks.network(), batches, loss="mse", budget=Budget(macs=0.9), epochs=8)
    assert found.chosen["1"] == ["max pool"]


def test_a_one_dimensional_model_comes_back_trained_within_its_budget(delayed):
    model, (inputs, targets) = Signals(), delayed[0]
    before = copy.deepcopy(model.state_dict())
    found = run(model, delayed, budget=Budget(params=800), epochs=6)
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert sorted(sum(found.chosen.values(), [])) == ["k1", "k1", "k9"]  # noqa: RUF017
    assert (found.params, found.macs) == (
        count_params(found.model),
        count_macs(found.model, inputs),
    )
    assert (found.model(inputs) - targets).square().mean() < 0.05
    assert_close(capture(found.model, inputs).module()(inputs), found.model(inputs))


def test_optional_choices_vanish_and_named_ones_decide_together(delayed):
    found = run(Signals(optional=True), delayed, budget=Budget(params=650))
    assert sorted(found.chosen.values()) == [[], [], ["k9"]]
    assert found.model(delayed[0][0]).shape == delayed[0][1].shape
    shared = run(Signals(name="all", most=2), delayed)
    assert [list(block.candidates) for block in shared.model.blocks] == [shared.chosen["all"]] * 3
    assert len(shared.chosen["all"]) == 2


def deep_or_shallow():
    def layer():
        return Choice({f"k{k}": nn.Conv1d(8, 8, k, padding=k // 2) for k in (1, 5)})

    depth = Choice({"one": layer(), "two": nn.Sequential(layer(), layer())}, name="depth")
    return nn.Sequential(nn.Conv1d(2, 8, 1), depth, nn.Conv1d(8, 1, 1))


def test_nested_choices_find_the_depth_that_a_task_needs(delayed, tmp_path):
    found, (inputs, targets) = run(deep_or_shallow(), delayed, epochs=8), delayed[0]
    assert list(found.chosen.values()) == [["two"], [], ["k5"], ["k5"]]
    assert (found.model(inputs) - targets).square().mean() < 0.05
    assert list(found.runners_up["depth"]) == ["one"] and 0 < found.runners_up["depth"]["one"] < 1
    bayesnas.save(found.model, tmp_path)
    assert_close(bayesnas.load(tmp_path, deep_or_shallow())(inputs), found.model(inputs))


@pytest.mark.parametrize("macs", [1500, 3000, 6000, 11_000])
def test_nested_choices_cost_what_their_networks_do(macs, delayed):
    settings = SearchSettings(budget=Budget(macs=macs))
    prepared = Search(deep_or_shallow(), delayed, settings, Hardware(settings), Customs("mse"))
    for progress in 0.3, 0.6, 1:
        worth = torch.rand_like(prepared.supernet.scale)
        alive = prepared.prior.alive = prepared.cycle.policy.controller.decide(worth, progress)
        assert prepared.budgeted.sizes(alive) == prepared.budgeted.counted(alive)
    model, x = prepared.budgeted.narrowed(alive), delayed[0][0]
    assert count_macs(model, x) <= macs and model(x).shape == delayed[0][1].shape


def test_widths_are_cut_to_a_budget_that_no_choice_of_candidates_meets(delayed):
    found, (inputs, targets) = (
        run(Signals(), delayed, budget=Budget(params=400), widths=True, epochs=8),
        delayed[0],
    )
    assert ["k9"] in found.chosen.values() and found.widths["stem"] < 8
    assert found.params == count_params(found.model) <= 400
    assert (found.model(inputs) - targets).square().mean() < 0.05


def test_a_baseline_takes_the_same_candidate_everywhere(delayed):
    found = run(Signals(), delayed, budget=Budget(params=800), epochs=6, baseline=True)
    assert list(found.baseline.chosen.values()) == [["k3"]] * 3 and found.baseline.params <= 800
    assert found.model is found.searched.model and found.score > found.baseline.score
    assert "A plain network" in str(found.verdict)


def test_the_published_algorithm_keeps_to_a_choices_limit(delayed):
    found = run(Signals(), delayed, lambda_=1e-4, curvature="diagonal", epochs=1)
    assert [len(kept) for kept in found.chosen.values()] == [1, 1, 1]


def test_shared_weights_never_break_the_budget(delayed):
    model = Signals()
    model.blocks[1].candidates["k9"] = model.blocks[0].candidates["k9"]
    found = run(model, delayed, budget=Budget(params=900), epochs=1)
    assert found.params == count_params(found.model) <= 900


def test_a_candidate_that_works_in_place_leaves_the_others_input_alone():
    x = torch.randn(4, 3)
    assert_close(Choice({"a": nn.ReLU(inplace=True), "b": nn.Identity()})(x), x.relu() + x)
    assert (x < 0).any()


def test_a_latency_budget_drops_the_candidate_that_is_slow(delayed, monkeypatch):
    clock = [0.0]

    def tick():
        clock[0] += 1e-4
        return clock[0]

    class Slow(nn.Conv1d):
        def forward(self, x):
            clock[0] += 0.01
            return super().forward(x)

    monkeypatch.setattr(time, "perf_counter", tick)
    model = Signals()
    for block in model.blocks:
        block.candidates["k9"] = Slow(8, 8, 9, padding=4)
    found = run(model, delayed, budget=Budget(latency=15), epochs=4)
    assert [kept for (kept,) in found.chosen.values()].count("k9") == 1


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (nn.Conv1d(2, 1, 1), {}, "holds no Choice"),
        (Choice({"a": nn.Conv1d(2, 1, 1), "b": nn.Conv1d(2, 1, 3)}), {}, "tensors of one shape"),
        (Choice({k: Choice(convs(), name="x") for k in "ab"}), {}, "different candidates"),
        (Signals(), {"widths": True}, "give one"),
        (Signals(), {"widths": True, "budget": Budget(params=4)}, "smallest network has"),
        (
            nn.Sequential(Choice(convs(), name="x"), Choice({"a": nn.Tanh()}, name="x")),
            {},
            "differ",
        ),
        (Choice(convs()), {}, "does not fit inputs"),
        (Signals(), {"budget": Budget(params=100)}, "smallest network has 249"),
        (Signals(), {"network": Network(cells=3)}, "for the built-in spaces"),
    ],
)
def test_a_mistake_is_named(model, options, message, delayed):
    with pytest.raises(UserError, match=message):
        run(model, delayed, **options)
