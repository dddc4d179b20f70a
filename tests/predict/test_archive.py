import io
import json
import os
import zipfile

import pytest
import torch
from torch import nn

from bayesnas.data.load import load_dataset
from bayesnas.data.loader import Standardise
from bayesnas.data.settings import Data
from bayesnas.errors import UserError
from bayesnas.predict import load_model
from bayesnas.runs.export import export_model
from tests.data.files import arrays

GRAPH, WEIGHTS = "models/model.json", "data/weights/model_weights_config.json"


class Assorted(nn.Module):
    """Constants, tied weights, several results, lists, sums on the batch size, and modes."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.head = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 2)
        self.second.weight, self.order = self.first.weight, torch.tensor([3, 1, 2, 0])
        self.register_buffer("mask", torch.ones(8, 8).triu(1).bool(), persistent=False)

    def forward(self, x):
        rows = self.second(self.first(x.reshape(x.shape[0] * 8, 8)).relu_()).view(-1, 8, 8)
        left, right = rows.masked_fill(self.mask, -torch.inf).softmax(2).chunk(2, 2)
        joined = torch.cat([left[:, :, self.order], right + torch.arange(4).float()], 2)
        with torch.no_grad():
            scale = joined.abs().mean()
        with torch.autocast("cpu", torch.bfloat16):
            rough = self.first(joined).float()
        with torch.autocast("cpu", enabled=False):
            return self.head((joined + rough).view(x.shape[0], 8, 8).max(1).values) / scale


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """The archive, an input and its output."""
    dataset = load_dataset(Data("arrays", str(arrays(tmp_path_factory.mktemp("a") / "a.npz"))))
    model, x = Assorted(), torch.rand(3, 1, 8, 8)
    return export_model(model, dataset), x, model(Standardise(dataset)(x))


class Marker:
    """Unpickling it makes a folder named `ran`."""

    def __reduce__(self):
        return os.mkdir, ("ran",)


def pickled():
    file = io.BytesIO()
    torch.save(Marker(), file)
    return file.getvalue()


def edited(members, name, edit):
    content = json.loads(members[name])
    edit(content)
    return {name: json.dumps(content)}


def pickled_weight(members):
    def edit(weights):
        next(iter(weights["config"].values())).update(use_pickle=True, path_name="marker")

    return edited(members, WEIGHTS, edit) | {"data/weights/marker": pickled()}


def calling(target):
    def edit(program):
        program["graph_module"]["graph"]["nodes"][0]["target"] = target

    return lambda members: edited(members, GRAPH, edit)


def calling_in_a_block(members):
    def edit(program):
        block = program["graph_module"]["graph"]["nodes"][-1]["inputs"][4]["arg"]["as_graph"]
        block["graph"]["nodes"][0]["target"] = "torch.os.mkdir"

    return edited(members, GRAPH, edit)


def size_expression(members):
    code = b"\"expr_str\": \"__import__('os').mkdir('ran') or "
    return {GRAPH: members[GRAPH].replace(b'"expr_str": "', code, 1)}


def guard(members):
    code = ["__import__('os').mkdir('ran') is None"]
    return edited(members, GRAPH, lambda program: program.update(guards_code=code))


@pytest.fixture
def altered(exported, tmp_path, monkeypatch):
    def write(change):
        with zipfile.ZipFile(io.BytesIO(exported[0])) as archive:
            members = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
        with zipfile.ZipFile("model.pt2", "w") as archive:
            for name, content in (members | change(members)).items():
                archive.writestr(f"archive/{name}", content)
        return "model.pt2"

    monkeypatch.chdir(tmp_path)
    return write


def test_the_loaded_model_is_the_exported_one(exported, altered):
    loaded = load_model(altered(lambda _: {}))
    assert (loaded.classes, loaded.shape, loaded.values) == (["0", "1"], (1, 8, 8), "pixels")
    torch.testing.assert_close(loaded.model(exported[1]), exported[2])


def test_pytorchs_own_loader_does_run_the_marker(altered):
    with pytest.raises(Exception):  # noqa: B017
        torch.export.load(altered(pickled_weight))
    assert os.path.exists("ran")


@pytest.mark.parametrize(
    "change",
    [
        pickled_weight,
        lambda _: {"data/weights/model.pt": pickled()},
        lambda _: {"data/aotinductor/model/kernel.so": b""},
        calling("torch.os.mkdir"),
        calling_in_a_block,
        calling("torch.ops.aten.from_file.default"),
        calling("torch.ops.aten.add.__class__"),
    ],
)
def test_an_archive_with_code_is_refused(change, altered):
    with pytest.raises(UserError, match="could run code"):
        load_model(altered(change))
    assert not os.path.exists("ran")


@pytest.mark.parametrize(
    "change", [size_expression, guard, lambda _: {"data/sample_inputs/model.pt": pickled()}]
)
def test_the_pickle_and_python_that_every_archive_has_are_never_read(change, exported, altered):
    torch.testing.assert_close(load_model(altered(change)).model(exported[1]), exported[2])
    assert not os.path.exists("ran")
