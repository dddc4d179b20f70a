import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import spearmanr
from torch.utils.data import DataLoader, TensorDataset

from bayesnas.bayes.budget import keep_uncertain
from bayesnas.curvature import gate_curvature
from bayesnas.data.load import load_dataset
from bayesnas.data.loader import Loader, TrainingLoader
from bayesnas.data.settings import Data
from bayesnas.engine.hardware import Hardware
from bayesnas.engine.observer import Observer
from bayesnas.engine.trainer import Trainer
from bayesnas.errors import UserError
from bayesnas.graph.cost import count_macs, count_params
from bayesnas.models.cells import FoundNetwork
from bayesnas.models.links import Layout
from bayesnas.models.supernet import Supernet
from bayesnas.search import Budget, search, space
from bayesnas.search.pipeline import Search
from bayesnas.search.settings import SearchSettings
from bayesnas.settings import Network, Training
from bayesnas.train import train
from tests.models.cells import darts_v2, prepared

NETWORK = Network(cells=5, channels=8)


@pytest.fixture(scope="module")
def digits():
    return load_dataset(Data("digits"))


def is_connected(links, nodes):
    reached = {0, 1}
    for link in links:
        assert link.source in reached
        reached.add(link.target)
    return reached == set(range(2 + nodes)) and {0, 1} <= {link.source for link in links}


def counted(architecture):
    with torch.device("meta"):
        network, x = FoundNetwork(architecture), torch.empty(1, *architecture.network.input_shape)
    return {"params": count_params(network), "macs": count_macs(network, x)}


def untrained_search(nodes, **changes):
    supernet = space("darts", (1, 9, 8), 3, cells=4, channels=4, nodes=nodes)
    checked = SearchSettings(network=NETWORK, **changes)
    return prepared(supernet, checked)


def rough(shape, dead):
    """Values over many orders of magnitude, a share of them zero."""
    return torch.randn(shape).mul(5).exp() * (torch.rand(shape) >= dead)


@settings(max_examples=8)
@given(
    seed=st.integers(0, 999),
    nodes=st.integers(1, 4),
    dead=st.sampled_from([0, 0.7, 1]),
    measure=st.sampled_from(["params", "macs"]),
    slack=st.sampled_from([0, 0.02, 0.3]),
)
def test_budgeted_cells_are_connected_and_never_too_large(seed, nodes, dead, measure, slack):
    torch.manual_seed(seed)
    size = getattr(untrained_search(nodes).budgeted.costs, measure)
    limit = size.base + slack * int(size.costs.sum())
    run = untrained_search(nodes, budget=Budget(**{measure: limit}))
    for progress in (0.5, 1):
        run.prior.alive = run.cycle.policy.controller.decide(
            rough(run.supernet.scale.shape, dead), progress
        )
        assert run.prior.variance().isfinite().all()
    found = run.architecture()
    assert all(is_connected(links, nodes) for links in found.cells.values())
    assert counted(found) == run.budgeted.sizes(run.prior.alive)
    assert counted(found)[measure] <= limit


@settings(max_examples=12)
@given(seed=st.integers(0, 999), nodes=st.integers(1, 4), dead=st.sampled_from([0, 0.7, 0.95, 1]))
def test_cells_pruned_as_published_are_connected(seed, nodes, dead):
    torch.manual_seed(seed)
    run = untrained_search(nodes, lambda_=0.01)
    for _ in range(3):
        run.prior.update(*(rough(run.supernet.scale.shape, dead) for _ in range(2)), 0.01)
        run.prior.alive = keep_uncertain(run.prior)
        assert run.prior.variance().isfinite().all()
    found = run.architecture()
    assert all(is_connected(links, nodes) for links in found.cells.values())


def test_an_impossible_budget_is_refused_with_the_least_size():
    least = untrained_search(2).budgeted.costs.params.base
    with pytest.raises(UserError, match=f"smallest network has {least:,}"):
        untrained_search(2, budget=Budget(params=least - 1))


def test_the_python_api_goes_from_a_loader_to_an_accurate_network(digits, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (everything,) = Loader(digits, digits.train, 10_000)
    loader = DataLoader(TensorDataset(*everything), 64, shuffle=True)
    supernet = space("darts", (1, 8, 8), 10, cells=3, channels=8, nodes=2)
    before, random_state = copy.deepcopy(supernet.state_dict()), torch.get_rng_state()
    options = {"budget": Budget(params=0.4), "epochs": 1, "cycles": 3, "network": NETWORK}

    found = search(supernet, loader, **options)
    trained = train(found.architecture, loader, epochs=4, lr=0.1)

    assert torch.equal(torch.get_rng_state(), random_state) and not list(tmp_path.iterdir())
    torch.testing.assert_close(supernet.state_dict(), before, rtol=0, atol=0)
    assert search(supernet, loader, **options).architecture == found.architecture
    assert search(supernet, loader, **options, seed=1).architecture != found.architecture
    assert (trained.params, trained.macs) == (found.params, found.macs)
    ((inputs, targets),) = Loader(digits, digits.test, 10_000)
    assert (trained.model(inputs).argmax(1) == targets).float().mean() > 0.9


@pytest.mark.parametrize("loss", ["mse", "bce"])
def test_regression_and_multi_label_targets_are_learned(loss, digits):
    ((images, labels),) = Loader(digits, digits.train, 10_000)
    targets = torch.stack([labels % 2, labels > 4], dim=1).float()
    loader = DataLoader(TensorDataset(images, targets), 64, shuffle=True)
    supernet = space("darts", (1, 8, 8), 2, cells=3, channels=8, nodes=1)
    options = {"loss": loss, "epochs": 3, "lr": 0.05}
    found = search(supernet, loader, budget=Budget(macs=0.7), network=NETWORK, cycles=2, **options)
    outputs = train(found.architecture, loader, auxiliary=0, **options).model(images)
    guesses = outputs.sigmoid() if loss == "bce" else outputs
    assert (guesses - targets).square().mean() < targets.var() / 2


class OneIterator:
    """Behaves as a `DataLoader` with persistent workers does."""

    def __init__(self, batches):
        self.batches = batches

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        self.left = iter(self.batches)
        return self

    def __next__(self):
        return next(self.left)


def test_measuring_does_not_disturb_a_loader_with_one_iterator(digits):
    batches = list(Loader(digits, digits.train, 16))[:4]
    supernet = space("darts", (1, 8, 8), 10, cells=3, channels=4, nodes=1)
    options = {"epochs": 1, "cycles": 2, "warmup": 0, "network": NETWORK}
    checked = SearchSettings(**options)
    searches = (
        Search(supernet, x, checked, Hardware(checked)) for x in (batches, OneIterator(batches))
    )
    runs = (each.run(Observer()) for each in searches)
    torch.testing.assert_close(*(run.model.state_dict() for run in runs), rtol=0, atol=0)


def test_a_found_cell_trains_steadily_at_a_high_rate_with_the_published_parameters(digits):
    architecture = darts_v2(Layout((1, 8, 8), 10, cells=3, channels=16))
    loader, options = TrainingLoader(digits, 64), {"lr": 0.1, "auxiliary": 0, "drop_path": 0}
    trained = train(architecture, loader, epochs=2, **options)
    ((inputs, targets),) = Loader(digits, digits.test, 10_000)
    assert torch.nn.functional.cross_entropy(trained.model(inputs), targets) < 0.3
    assert trained.params == counted(architecture)["params"]


def test_a_last_batch_of_one_sample_trains():
    loader = DataLoader(TensorDataset(torch.randn(5, 1, 8, 8), torch.arange(5)), 4)
    model = train(darts_v2(Layout((1, 8, 8), 5, cells=3, channels=4)), loader, epochs=1).model
    assert model.body.stem[1].num_batches_tracked == 2


def test_mixed_precision_trains_in_bfloat16(digits):
    seen, architecture = set(), darts_v2(Layout((1, 8, 8), 10, cells=3, channels=8))
    options = {"epochs": 2, "lr": 0.1, "auxiliary": 0, "precision": "bf16-mixed"}

    def record(module, inputs, output):
        if isinstance(module, torch.nn.Conv2d):
            seen.add(output.dtype)

    with torch.nn.modules.module.register_module_forward_hook(record):
        model = train(architecture, TrainingLoader(digits, 64), **options).model
    assert torch.bfloat16 in seen
    ((inputs, targets),) = Loader(digits, digits.test, 10_000)
    assert (model(inputs).argmax(1) == targets).float().mean() > 0.7


def test_factored_ranks_a_trained_supernets_gates_as_exact_does(digits):
    torch.manual_seed(0)
    supernet, training = (
        Supernet(space("darts", (1, 8, 8), 10, cells=3, channels=8)),
        Training(epochs=2, lr=0.1),
    )
    supernet.balance()
    trainer = Trainer(supernet, TrainingLoader(digits, 64), training, Hardware(training))
    trainer.train()
    assert trainer.evaluate(Loader(digits, digits.validation, 128)).accuracy > 0.9
    batches = list(Loader(digits, digits.train.subset(torch.arange(512)), 128))
    factored, exact = (
        gate_curvature(supernet, batches, method=method)["gate.weight"].flatten()
        for method in ("factored", "exact")
    )
    assert spearmanr(factored, exact).statistic >= 0.98


def test_exact_gate_curvature_through_the_cpu_kernels_matches_autograd_in_float64():
    torch.manual_seed(0)
    supernet = Supernet(space("darts", (1, 5, 6), 3, cells=3, channels=4, nodes=2))
    x = torch.randn(2, 1, 5, 6)
    supernet.balance()
    actual = gate_curvature(supernet, [(x, torch.zeros(2).long())], method="exact")["gate.weight"]
    oracle = copy.deepcopy(supernet).double().eval()
    logits, wanted = oracle(x.double()), 0
    for row in logits:
        grads = [
            torch.autograd.grad(logit, oracle.gate.weight, retain_graph=True)[0] for logit in row
        ]
        jacobian, p = torch.stack(grads), row.detach().softmax(0)
        hessian = p.diag() - p.outer(p)
        wanted += torch.einsum("ai,ab,bi->i", jacobian, hessian, jacobian) / len(x)
    torch.testing.assert_close(actual, wanted.float(), rtol=1e-3, atol=1e-6 * wanted.max().item())


def untrained_benchmark_cell(**changes):
    checked = SearchSettings(**changes)
    supernet = space("nasbench201", (3, 8, 8), 10, cells=3, channels=4)
    return prepared(supernet, checked)


def test_rivals_for_an_edge_do_not_crowd_out_what_the_budget_has_room_for():
    worth = {"nor_conv_3x3": 1.3, "nor_conv_1x1": 1.0, "skip_connect": 0.1, "avg_pool_3x3": 0.1}
    run = untrained_benchmark_cell(budget=Budget(params=765_773))
    curvature = torch.ones_like(run.supernet.scale)
    for index, option in enumerate(run.supernet.members):
        curvature[index] = worth[option.candidate] * (1 + run.options.number[option] / 1000)
    for cycle in range(1, 11):
        run.prior.alive = run.cycle.policy.controller.decide(curvature, cycle / 10)
    kept = sorted(link.operation for link in run.architecture().cells["cell"])
    assert kept == ["nor_conv_1x1"] * 4 + ["nor_conv_3x3"] * 2


@pytest.mark.parametrize(("name", "variance"), [("nasbench201", 1), ("darts", 1), ("tree", 0.5**4)])
def test_after_a_cycle_only_the_nodes_of_a_needed_cell_regain_unit_variance(name, variance):
    checked = SearchSettings()
    run = prepared(space(name, (3, 8, 8), 10, cells=3), checked)
    torch.nn.init.constant_(run.supernet.gate.weight, 0.5)
    run.supernet.fold()
    run.parts.cut(1)
    variances = run.supernet.variances()
    torch.testing.assert_close(variances, torch.full_like(variances, variance))


@pytest.mark.parametrize("name", ["darts", "nasbench201", "tree"])
def test_a_latency_budget_holds_in_a_built_in_space(name, digits, monkeypatch):
    def milliseconds(models, inputs):
        return [count_macs(model, inputs) / 1e3 for model in models]

    monkeypatch.setattr("bayesnas.engine.latency.milliseconds", milliseconds)
    monkeypatch.setattr("bayesnas.models.option_cost.milliseconds", milliseconds)
    supernet = space(
        name, digits.shape, 10, cells=3, channels=4, nodes=None if name == "tree" else 2
    )
    options = {"network": Network(cells=3, channels=4), "latency_batch": 1, "cycles": 2}
    batches = [next(iter(TrainingLoader(digits, 16)))] * 3
    found = search(supernet, batches, budget=Budget(latency=0.7), epochs=1, **options)
    assert 0.3 <= found.macs / counted(supernet.architecture)["macs"] <= 0.7
