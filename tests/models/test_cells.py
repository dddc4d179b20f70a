import copy
import json

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from bayesnas.errors import UserError
from bayesnas.graph.cost import count_params
from bayesnas.models.architecture import Architecture
from bayesnas.models.cells import FoundNetwork, space
from bayesnas.models.links import Layout
from bayesnas.models.supernet import Supernet
from tests.models.cells import darts_v2
from tools.benchmarks.plain_supernet import parameter_pairs, plain_copy

SMALL = Layout((3, 9, 12), 4, cells=3, channels=6)


@pytest.mark.parametrize(
    ("layout", "params"),
    [
        (Layout((3, 32, 32), 10), 3_349_342),
        (Layout((3, 224, 224), 1000, cells=14, channels=48, stem="imagenet"), 4_718_752),
    ],
)
def test_darts_v2_has_the_published_parameter_count(layout, params):
    with torch.device("meta"):
        network = FoundNetwork(darts_v2(layout))
        assert network(torch.empty(2, *layout.input_shape)).shape == (2, layout.classes)
    assert count_params(network) == params


@pytest.mark.parametrize(("shape", "channels"), [((3, 16, 16), 16), ((1, 9, 7), 5)])
def test_the_supernet_equals_the_plain_one_in_float64(shape, channels):
    torch.manual_seed(0)
    tuned = Supernet(space("darts", shape, 10, cells=3, channels=channels))
    torch.nn.init.uniform_(tuned.gate.weight, 0.2, 0.6)
    plain, x, y = plain_copy(tuned).double(), torch.randn(4, *shape), torch.arange(4)
    outputs = tuned(x), plain(x.double())
    sum(functional.cross_entropy(output, y) for output in outputs).backward()
    assert_close(outputs[0], outputs[1].float())
    for wanted, actual in parameter_pairs(plain, tuned):
        assert (actual.grad - wanted.grad).norm() <= 1e-3 * wanted.grad.norm()
    assert_close(tuned.eval()(x), plain.eval()(x.double()).float())


def test_removed_operations_are_gone_and_act_as_gates_at_zero():
    torch.manual_seed(0)
    masked = Supernet(space("darts", (1, 8, 8), 3, cells=4, channels=4))
    torch.nn.init.uniform_(masked.gate.weight, 0.2, 0.6)
    cut, groups, x = copy.deepcopy(masked), masked.groups(), torch.randn(3, 1, 8, 8)
    alive = torch.rand(groups.count) < 0.5
    alive[196:] = True
    masked.gate.weight.data *= groups.spread(alive)
    cut.fold()
    cut.remove(alive)
    assert_close(cut(x), masked(x))
    assert_close(cut.eval().ungated()(x), cut(x))
    assert sum(len(c.candidates) for c in cut.choices) == groups.spread(alive)[: 4 * 98].sum()


def test_a_found_network_trains_as_its_float64_form_does():
    torch.manual_seed(0)
    network, x = FoundNetwork(darts_v2(SMALL), auxiliary=True), torch.randn(6, 3, 9, 12)
    network.drop_path = 0.3
    oracle, outputs = copy.deepcopy(network).double(), []
    for model, inputs in [(network, x), (oracle, x.double())]:
        torch.manual_seed(1)
        outputs.append(torch.cat(model(inputs)))
        outputs[-1].square().sum().backward()
    assert_close(outputs[0], outputs[1].float(), rtol=1e-3, atol=1e-4)
    for actual, wanted in zip(network.parameters(), oracle.parameters(), strict=True):
        assert (actual.grad - wanted.grad).norm() <= 1e-3 * wanted.grad.norm() + 1e-4


def test_drop_path_acts_on_each_sample_and_only_in_training():
    torch.manual_seed(0)
    network, twins = FoundNetwork(darts_v2(SMALL)), torch.randn(1, 3, 9, 12).expand(2, -1, -1, -1)
    network.drop_path = 0.5
    assert not torch.allclose(*network(twins), atol=1e-3)
    assert_close(*network.eval()(twins))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_architecture_file_reads_back(tmp_path, encoding):
    architecture = darts_v2(SMALL)
    (tmp_path / "architecture.json").write_text(architecture.to_json(), encoding, newline="\r\n")
    assert Architecture.load(tmp_path) == architecture


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda a: a["cells"].pop("reduction"), "reduction is missing"),
        (lambda a: a.update(format=2), "format is 2"),
        (lambda a: a["cells"].update(normal=[]), "normal has no link into node 2"),
        (lambda a: a["cells"]["normal"][3].update(operation="conv"), r"normal\[3\].operation"),
        (lambda a: a["cells"]["normal"][1].update(source=2), r"normal\[1\].source"),
        (lambda a: a["cells"]["normal"][1].update(target="2"), r"normal\[1\].target"),
        (lambda a: a["cells"]["normal"][0].update(target=7), "no link into node 6"),
        (lambda a: a["cells"]["normal"].append(a["cells"]["normal"][0]), r"normal\[8\] repeats"),
        (lambda a: a["cells"].update(other=[]), "cells.other is not a cell"),
        (lambda a: a.update(space="nasnet"), "space is 'nasnet'"),
        (lambda a: a["network"].update(cells=10**9), "network.cells"),
        (lambda a: a["network"].update(input_shape=[3]), "network.input_shape"),
    ],
)
def test_a_malformed_architecture_file_names_the_field(tmp_path, change, message):
    data = json.loads(darts_v2(SMALL).to_json())
    change(data)
    (tmp_path / "a.json").write_text(json.dumps(data))
    with pytest.raises(UserError, match=message):
        Architecture.load(tmp_path / "a.json")
