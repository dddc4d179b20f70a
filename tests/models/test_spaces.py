import copy
import json
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from bayesnas.errors import UserError
from bayesnas.graph.cost import count_macs, count_params
from bayesnas.models.architecture import Architecture
from bayesnas.models.cells import FoundNetwork, space
from bayesnas.models.links import Layout
from bayesnas.models.supernet import Supernet
from bayesnas.search import Budget, Network
from bayesnas.search.settings import SearchSettings
from tests.models.cells import darts_v2, prepared
from tools.benchmarks.plain_tree import plain_copy

SHAPE = 1, 9, 7
DARTS_V2 = (
    "Genotype(normal=[('sep_conv_3x3', 0), ('sep_conv_3x3', 1), ('sep_conv_3x3', 0), "
    "('sep_conv_3x3', 1), ('sep_conv_3x3', 1), ('skip_connect', 0), ('skip_connect', 0), "
    "('dil_conv_3x3', 2)], normal_concat=[2, 3, 4, 5], reduce=[('max_pool_3x3', 0), "
    "('max_pool_3x3', 1), ('skip_connect', 2), ('max_pool_3x3', 1), ('max_pool_3x3', 0), "
    "('skip_connect', 2), ('skip_connect', 2), ('max_pool_3x3', 1)], reduce_concat=range(2, 6))"
)


def test_the_unpruned_networks_have_their_published_sizes():
    with torch.device("meta"):
        assert count_params(space("tree", (3, 32, 32), 10)) == 5_724_330
        convs = space("nasbench201", (3, 32, 32), 10, cells=15, operations=["nor_conv_3x3"])
        assert count_params(FoundNetwork(convs.architecture)) == 1_531_546


def test_the_tree_network_equals_the_plain_one_in_float64():
    torch.manual_seed(0)
    tuned, x = space("tree", SHAPE, 3, cells=3, channels=4), torch.randn(4, *SHAPE)
    plain = plain_copy(tuned).double()
    outputs = tuned(x), plain(x.double())
    sum(output.square().sum() for output in outputs).backward()
    assert_close(outputs[0], outputs[1].float(), rtol=1e-3, atol=1e-4)
    for actual, wanted in zip(tuned.parameters(), plain.parameters(), strict=True):
        assert (actual.grad - wanted.grad).norm() <= 1e-3 * wanted.grad.norm() + 1e-4


def test_the_nasbench_supernet_trains_as_its_float64_form_does():
    torch.manual_seed(0)
    tuned, x = Supernet(space("nasbench201", SHAPE, 3, channels=4)), torch.randn(4, *SHAPE)
    oracle = copy.deepcopy(tuned).double()
    (tuned(x).square().sum() + oracle(x.double()).square().sum()).backward()
    for actual, wanted in zip(tuned.parameters(), oracle.parameters(), strict=True):
        assert (actual.grad - wanted.grad).norm() <= 1e-3 * wanted.grad.norm() + 1e-4


def untrained(name, **changes):
    checked = SearchSettings(network=Network(cells=3), **changes)
    return prepared(space(name, SHAPE, 3, cells=3, channels=4), checked)


def decided(run, dead=0.0):
    for progress in (0.3, 0.6, 1):
        shape = run.supernet.scale.shape
        curvature = torch.randn(shape).mul(2).exp() * (torch.rand(shape) >= dead)
        run.prior.alive = run.cycle.policy.controller.decide(curvature, progress)
    return run.architecture()


@settings(max_examples=10)
@given(
    name=st.sampled_from(["tree", "nasbench201"]),
    seed=st.integers(0, 999),
    dead=st.sampled_from([0, 0.7, 1]),
    measure=st.sampled_from(["params", "macs"]),
    slack=st.sampled_from([0, 0.1, 0.5]),
)
def test_any_pruned_space_builds_within_its_budget(name, seed, dead, measure, slack):
    torch.manual_seed(seed)
    size = getattr(untrained(name).budgeted.costs, measure)
    limit = size.base + slack * int(size.costs.sum())
    run = untrained(name, budget=Budget(**{measure: limit}))
    found, x = decided(run, dead), torch.randn(2, *SHAPE)
    network = FoundNetwork(found)
    sizes = {"params": count_params(network), "macs": count_macs(network, x)}
    assert sizes == run.budgeted.sizes(run.prior.alive) and sizes[measure] <= limit
    run.supernet.remove(run.prior.alive)
    assert run.supernet(x).shape == network(x).shape == (2, 3)
    for links in found.cells.values():
        assert len({(link.source, link.target) for link in links}) == len(links)
    if name == "tree" and not slack:
        assert not any(found.cells.values())


@pytest.mark.parametrize("share", [0.15, 0.3, 0.6])
def test_a_darts_budget_is_met_within_five_percent(share):
    torch.manual_seed(0)
    size = untrained("darts").budgeted.costs.params
    limit = size.base + share * int(size.costs.sum())
    run = untrained("darts", budget=Budget(params=limit))
    assert 0.95 * limit <= count_params(FoundNetwork(decided(run))) <= limit


def favouring(run, worth):
    """The cells that a search ends with, if an option's curvature is always `worth(edge, name)`."""
    curvature = torch.ones_like(run.supernet.scale)
    for index, (decision, candidate) in enumerate(run.supernet.members):
        curvature[index] = worth(run.options.edges[decision], candidate)
    for cycle in range(1, 5):
        run.prior.alive = run.cycle.policy.controller.decide(curvature, cycle / 4)
    return run.architecture()


def test_no_node_takes_the_budget_of_the_others():
    torch.manual_seed(0)
    size = untrained("darts").budgeted.costs.params
    run = untrained("darts", budget=Budget(params=size.base + 0.14 * int(size.costs.sum())))
    found = favouring(run, lambda edge, name: (1 + torch.rand(())) * 10 ** (edge.target == 5))
    assert max(len(node) for nodes in found.notation().values() for node in nodes) == 3


def test_nodes_take_more_than_their_part_rather_than_leave_the_budget_unused():
    size = untrained("darts").budgeted.costs.params
    limit = size.base + 0.4 * int(size.costs.sum())
    run = untrained("darts", budget=Budget(params=limit))
    found = favouring(run, lambda edge, name: 100 if "dil" in name else 1)
    assert 0.95 * limit <= count_params(FoundNetwork(found)) <= limit


def test_two_operations_a_node_make_a_genotype_that_reads_back():
    torch.manual_seed(0)
    found = decided(untrained("darts", fan_in=2))
    assert Architecture.from_genotype(found.to_genotype()).notation() == found.notation()
    with pytest.raises(UserError, match="fan_in=2"):
        space("darts", SHAPE, 3, cells=3).architecture.to_genotype()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_genotype_file_loads(tmp_path, encoding):
    (file := tmp_path / "cell.py").write_text(f"# mine\r\nDARTS_V2 = {DARTS_V2}\r\n", encoding)
    assert Architecture.load(file) == darts_v2(Layout((3, 32, 32), 10))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("range(2, 6)", "open('made', 'w')", "reduce_concat must be a plain list"),
        ("range(2, 6)", "range(10**12)", "reduce_concat must be a plain list"),
        ("range(2, 6)", "range(2, 1000000000000)", "reduce_concat must list every inner node"),
        ("[2, 3, 4, 5]", "[3, 4, 5]", "normal_concat must list every inner node"),
        ("('dil_conv_3x3', 2)", "('conv_7x1_1x7', 2)", r"normal\[7\].operation"),
        ("('dil_conv_3x3', 2)", "2", r"normal\[7\] must be"),
        (", ('dil_conv_3x3', 2)", "", "two operations for each node"),
        ("reduce=", "reduction=", "reduce is missing"),
        ("6))", "6)", "does not parse"),
    ],
)
def test_a_bad_genotype_names_the_field_and_never_runs(old, new, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=message):
        Architecture.from_genotype(DARTS_V2.replace(old, new))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("tree", lambda a: a["cells"]["block2"].pop(0), r"block2\[0\] is on no path"),
        ("tree", lambda a: a["cells"]["block1"][3].update(source=1), r"block1\[3\] is not an edge"),
        ("tree", lambda a: a["network"].update(cells=6), "network.cells is 6, but 3"),
        ("nasbench201", lambda a: a["network"].update(cells=4), "multiple of 3"),
        ("nasbench201", lambda a: a["cells"].update(cell=a["cells"]["cell"][4:]), "on no path"),
    ],
)
def test_a_malformed_file_of_another_space_names_the_field(name, change, message, tmp_path):
    architecture = replace(space(name, SHAPE, 3, cells=3).architecture, dataset="digits")
    (file := tmp_path / "a.json").write_text(architecture.to_json())
    assert Architecture.load(file) == architecture
    change(data := json.loads(file.read_text()))
    file.write_text(json.dumps(data))
    with pytest.raises(UserError, match=message):
        Architecture.load(file)
