import copy
import json

import pytest
import torch
from torch.testing import assert_close

from bayesnas.engine.hardware import Hardware
from bayesnas.engine.observer import Observer
from bayesnas.engine.workload import Customs
from bayesnas.errors import Stopped, UserError
from bayesnas.graph.cost import count_macs, count_params
from bayesnas.search import Budget, search, space
from bayesnas.search.block_search import BlockSearch
from bayesnas.search.settings import SearchSettings
from bayesnas.train import Architecture, build, train
from tools.benchmarks.timing import relative_error

SHAPES = (3, 19, 17), (2, 300), (7,)
SHORT = {"epochs": 1, "cycles": 2, "curvature_samples": 32}


def data(shape, count=8):
    """The target is the mean of a sample's first channel, or its first column."""
    inputs = torch.randn(count, 16, *shape, generator=torch.Generator().manual_seed(0))
    return [(x, x[:, 0].reshape(16, -1).mean(1)) for x in inputs]


@pytest.mark.parametrize("shape", SHAPES)
def test_a_supernet_has_the_size_of_its_design_and_the_gradients_of_float64(shape):
    design = space("blocks", shape, 3, cells=3).supernet(5, 3)
    model, x = build(design), data(shape)[0][0]
    assert design.sizes() == {"params": count_params(model), "macs": count_macs(model, x)}
    oracle = copy.deepcopy(model).double()
    for network, inputs in (model, x), (oracle, x.double()):
        network(inputs).square().sum().backward()
    assert relative_error(*([p.grad for p in m.parameters()] for m in (model, oracle))) < 1e-4
    assert relative_error(*(list(m.buffers()) for m in (model, oracle))) < 1e-5


@pytest.mark.parametrize(
    ("shape", "measure", "size"),
    [(SHAPES[0], "macs", 60_000), (SHAPES[1], "params", 2000), (SHAPES[2], "macs", 300)],
)
def test_the_result_uses_its_budget_and_is_the_network_of_its_file(shape, measure, size, tmp_path):
    batches, settings = data(shape), SearchSettings(budget=Budget(**{measure: size}), **SHORT)
    run = BlockSearch(
        space("blocks", shape, 1), batches, settings, Hardware(settings), Customs("mse")
    )
    found, x = run.run(Observer()), batches[0][0]
    assert 0.9 * size <= getattr(found, measure) <= size < getattr(found.dense, measure)
    assert (found.params, found.macs) == (count_params(found.model), count_macs(found.model, x))
    assert_close(found.model(x), run.reduction.network.model.eval()(x), atol=1e-5, rtol=1e-4)
    (file := tmp_path / "architecture.json").write_text(found.architecture.to_json())
    assert Architecture.load(file) == found.architecture
    build(file).load_state_dict(found.model.state_dict())


def test_a_table_in_any_unit_is_learned():
    batches = [(x, 500 + 0.01 * (y + x[:, 3].abs())) for x, y in data((12,), 24)]
    found = search(
        space("blocks", (12,), 1), batches, loss="mse", budget=Budget(macs=150), epochs=6
    )
    x, y = (torch.cat(parts) for parts in zip(*batches, strict=True))
    assert found.score == max(found.searched.score, found.baseline.score)
    again = train(found.searched.architecture, batches, loss="mse", epochs=6).model
    for model in found.model, again:
        assert (model(x)[:, 0] - y).square().mean() < 0.3 * y.var()


def test_the_columns_that_do_not_matter_go():
    options = {"loss": "mse", "budget": Budget(macs=60), "baseline": False}
    found, x = (
        search(space("blocks", (50,), 1), data((50,), 60), epochs=4, **options),
        torch.randn(9, 50),
    )
    assert 0 in found.architecture.columns and len(found.architecture.columns) < 20
    assert (found.model(x)[:, 0] - x[:, 0]).square().mean() < 0.1


def test_the_plain_network_is_the_result_if_it_scores_better():
    def score(model):
        return float(model.architecture == plain)

    blocks, options = space("blocks", (40,), 1), {"loss": "mse", "score": score, **SHORT}
    plain = blocks.plain(4)
    found = search(blocks, data((40,)), budget=Budget(macs=200), **options)
    assert found.model is found.baseline.model and found.searched.score == 0
    assert found.macs <= 200 and "plain network's" in str(found.verdict)


def test_a_latency_under_a_millisecond_is_no_fraction_and_holds(monkeypatch):
    def milliseconds(models, inputs):
        return [count_macs(model, inputs) / 1e4 for model in models]

    monkeypatch.setattr("bayesnas.engine.latency.milliseconds", milliseconds)
    monkeypatch.setattr("bayesnas.search.block_sizes.milliseconds", milliseconds)
    found = search(
        space("blocks", (7,), 1), data((7,)), loss="mse", budget=Budget(latency=0.1), **SHORT
    )
    # How the search spends its budget depends on each operator's real time.
    assert found.searched.macs <= 1000 and 500 <= found.baseline.macs <= 1000


@pytest.mark.parametrize(("macs", "aligned"), [(600_000, True), (100_000, False)])
def test_for_onnxruntime_widths_fill_its_blocks_if_the_budget_allows(macs, aligned, monkeypatch):
    def milliseconds(models, inputs):
        return [count_macs(model, inputs) / 1e6 for model in models]

    monkeypatch.setattr("bayesnas.engine.latency.milliseconds", milliseconds)
    monkeypatch.setattr("bayesnas.search.block_sizes.milliseconds", milliseconds)
    monkeypatch.setattr("bayesnas.deploy.speed.as_deployed", lambda model, *_: model)
    monkeypatch.setattr("bayesnas.deploy.speed.fastest_multiple", lambda *_: 8)
    options = {"loss": "mse", "onnx": True, "baseline": False, **SHORT}
    shape, budget = (3, 8, 8), Budget(latency=macs / 1e6)
    found = search(space("blocks", shape, 1), data(shape, 3), budget=budget, **options)
    blocks = found.architecture.blocks
    widths = [x for block in blocks for b in block.branches for x in (block.width, b.hidden)]
    assert found.macs <= macs and all(width % 16 == 0 for width in widths) == aligned


def test_a_tiny_budget_gets_a_supernet_that_is_wide_enough_to_choose_from():
    blocks = space("blocks", (1, 28, 28), 10)
    tiny, usual = (blocks.supernet_for({"macs": macs}) for macs in (60_000, 1e6))
    assert 8 * 60_000 < tiny.sizes()["macs"] <= 12 * 60_000
    assert 3e6 < usual.sizes()["macs"] <= 3.5e6


class Interrupting(Observer):
    """Stops every run after five steps, and gives the next one its checkpoint."""

    state, steps = None, 0

    def progress(self, step, total):
        self.steps += 1
        self.stop_requested = self.steps % 5 == 4

    def save(self, state):
        self.state = {key: value.clone() for key, value in state().items()}

    def restore(self):
        return self.state


def test_a_search_that_is_stopped_in_every_stage_ends_as_an_unbroken_one():
    settings = SearchSettings(budget=Budget(macs=400), baseline=True, finetune=0.4, **SHORT)

    def run(observer):
        blocks, batches = space("blocks", (7,), 1), data((7,), 12)
        customs = Customs("mse", validation=batches[:2])
        return BlockSearch(blocks, batches, settings, Hardware(settings), customs).run(observer)

    whole, observer = run(Observer()), Interrupting()
    for _ in range(4):
        with pytest.raises(Stopped):
            run(observer)
    resumed = run(observer)
    for kind in "searched", "baseline":
        assert_close(*(getattr(x, kind).model.state_dict() for x in (whole, resumed)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budget": Budget(macs=0.5)}, "give a count"),
        ({"budget": Budget(params=3)}, "smallest network has"),
        ({"lambda_": 0.1}, "lambda is for cells"),
    ],
)
def test_a_mistake_in_the_settings_is_named(options, message):
    with pytest.raises(UserError, match=message):
        search(space("blocks", (7,), 1), data((7,)), loss="mse", **options)


@pytest.mark.parametrize(
    ("block", "message"),
    [
        ({"branches": [{"kind": "dense"}], "width": 4}, r"blocks\[0\].branches\[0\].kind"),
        ({"branches": [{"kind": "plain", "kernel": 2}], "width": 4}, "kernel must be odd"),
        ({"branches": [{"kind": "inverted"}], "width": 4}, "hidden is 0"),
        ({"branches": [{"kind": "plain"}], "width": 4, "skip": True}, "a width of 3"),
        ({"branches": [{"kind": "residual", "kernel": 63, "hidden": 9999}], "width": 999}, "limit"),
    ],
)
def test_a_mistake_in_a_file_is_named(block, message, tmp_path):
    content = {"format": 1, "space": "blocks", "input_shape": [3, 8, 8], "outputs": 2}
    (file := tmp_path / "a.json").write_text(json.dumps(content | {"blocks": [block]}))
    with pytest.raises(UserError, match=message):
        Architecture.load(file)
