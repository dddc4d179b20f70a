"""What `load` gives back is what `save` was given."""

import copy
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from bayesnas import load, save
from bayesnas.compress import compress
from bayesnas.errors import UserError
from bayesnas.search import Choice, search
from bayesnas.surgery.plan import Plan
from tests.commands.cli import ROOT
from tests.saving.residual import Residual

CUT = {"epochs": 0, "cycles": 1, "multiple": 1, "loss": "mse"}


def mlp(width=16):
    layers = nn.Linear(4, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Linear(width, 3)
    return nn.Sequential(*layers).eval()


def smaller(model, **keywords):
    return compress(model, [torch.randn(32, 4)], **CUT | keywords).model


def assert_same(loaded, saved, dtype=torch.float32):
    assert repr(loaded) == repr(saved)
    torch.testing.assert_close(loaded.state_dict(), saved.state_dict(), rtol=0, atol=0)
    inputs = torch.randn(5, 4, dtype=dtype)
    assert loaded(inputs).equal(saved(inputs))


def test_importing_the_package_does_not_import_torch():
    code = "import sys, bayesnas; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)


def test_the_dense_instance_and_the_random_state_are_left_alone(tmp_path):
    save(small := smaller(mlp()), tmp_path)
    dense = mlp()
    before, random = copy.deepcopy(dense), torch.get_rng_state()
    loaded = load(tmp_path, dense)
    assert torch.get_rng_state().equal(random)
    assert_same(loaded, small)
    nn.init.zeros_(loaded[3].bias)
    assert_same(dense, before)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["plan.json", "weights.safetensors"]
    assert len({file.stat().st_mode for file in tmp_path.iterdir()}) == 1


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_types_frozen_parameters_and_modes_are_the_saved_ones(dtype, tmp_path):
    small = smaller(mlp()).to(dtype).train()
    small[1].eval()
    small[0].requires_grad_(False)
    save(small, tmp_path)
    with torch.inference_mode():
        loaded = load(tmp_path, mlp().requires_grad_(False))
    assert_same(loaded, small, dtype)
    assert [p.requires_grad for p in loaded.parameters()] == [False] * 2 + [True] * 4
    assert [module.training for module in loaded] == [True, False, True, True]
    loaded(torch.randn(5, 4, dtype=dtype)).sum().backward()
    assert loaded[3].weight.grad.any()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_device_is_that_of_the_dense_instance(tmp_path):
    save(smaller(mlp()).cuda(), tmp_path)
    for device in "cpu", "cuda":
        state = load(tmp_path, mlp().to(device)).state_dict()
        assert {tensor.device.type for tensor in state.values()} == {device}


def test_tied_weights_are_stored_once_and_must_be_tied_alike(tmp_path):
    def build(tied=True):
        model = nn.Sequential(*(nn.Linear(*x) for x in [(4, 16), (16, 16), (16, 16), (16, 3)]))
        model[2].weight = model[1].weight if tied else model[2].weight
        return model

    save(small := smaller(build()), tmp_path / "small")
    assert_same(loaded := load(tmp_path / "small", build()), small)
    assert loaded[2].weight is loaded[1].weight
    for tied, message in (True, "was tied to 1.weight"), (False, "is tied to 1.weight, but"):
        save(build(tied), tmp_path)
        with pytest.raises(UserError, match=message):
            load(tmp_path, build(not tied))


def test_buffers_outside_the_state_dict_views_and_channels_last(tmp_path):
    def build(cached):
        model = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
        model.register_buffer("noise", torch.randn(6), persistent=False)
        model.register_buffer("view", model.noise[:3])
        model.register_buffer("cache", torch.zeros(cached), persistent=False)
        return model

    save(model := build(cached=9), tmp_path)
    loaded = load(tmp_path, build(cached=0))
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert loaded.noise.equal(model.noise) and not len(loaded.cache)
    assert loaded.weight.is_contiguous(memory_format=torch.channels_last)


def test_a_loaded_model_is_compressed_and_saved_again(tmp_path):
    save(smaller(mlp()), tmp_path)
    save(smallest := smaller(load(tmp_path, mlp())), tmp_path)
    assert_same(loaded := load(tmp_path, mlp()), smallest)
    assert loaded[0].out_features == 4 and Plan.of(loaded) == Plan.of(smallest)
    assert_same(load(tmp_path, loaded), smallest)


def test_a_normalised_weight_is_loaded_as_a_plain_one(tmp_path):
    def build():
        nn.utils.parametrizations.weight_norm((model := mlp())[3])
        return model

    save(small := smaller(build()), tmp_path)
    assert_same(load(tmp_path, build()), small)


def test_a_backbone_that_was_compressed_alone(tmp_path):
    model = nn.Sequential(smaller(mlp()), nn.Linear(3, 16), nn.ReLU(), nn.Linear(16, 2)).eval()
    dense = nn.Sequential(mlp(), nn.Linear(3, 16), nn.ReLU(), nn.Linear(16, 2))
    for each in model, smaller(model):
        save(each, tmp_path)
        assert_same(load(tmp_path, dense), each)


def test_a_parallel_wrapper_is_not_saved(tmp_path):
    save(nn.DataParallel(small := smaller(mlp())), tmp_path)
    assert_same(load(tmp_path, mlp()), small.cpu())


@pytest.mark.parametrize("steps", ["search", "search cut", "cut search"])
def test_the_result_of_a_search(steps, tmp_path):
    def build(names=("a.1", "b")):
        return nn.Sequential(Choice({name: mlp() for name in names}), nn.Tanh())

    model, batches = build(), [(torch.randn(32, 4), torch.randn(32, 3))]
    for step in steps.split():
        found = step == "search" and search(model, batches, loss="mse", epochs=2, cycles=1)
        model = found.model if found else smaller(model)
    save(model, tmp_path)
    assert_same(load(tmp_path, build()), model)
    assert len(model[0].candidates) == 1
    with pytest.raises(UserError, match="0 has no candidate"):
        load(tmp_path, build("cd"))


def test_a_folder_of_format_1_still_loads():
    folder = ROOT / "tests/stored/saved-1"
    expected = load_file(folder / "expected.safetensors")
    torch.testing.assert_close(load(folder, Residual())(expected["inputs"]), expected["outputs"])
