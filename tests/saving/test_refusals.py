"""Wrong models, damaged files and folders that hold something else."""

import copy
import errno
import json
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from bayesnas import load, save
from bayesnas.errors import UserError
from bayesnas.saving.manifest import Manifest
from bayesnas.saving.tensors import write_tensors
from tests.saving.test_round_trip import assert_same, mlp, smaller

PLAN, WEIGHTS = "plan.json", "weights.safetensors"


@pytest.fixture(scope="module")
def small():
    torch.manual_seed(0)
    return smaller(mlp())


@pytest.fixture
def folder(small, tmp_path):
    save(small, tmp_path)
    return tmp_path


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: mlp(32), r"0.weight is \[32, 4\], but was \[16, 4\] before the cut"),
        (lambda: mlp()[:3], "it has no 3.weight"),
        (lambda: mlp().append(nn.Linear(3, 3)), "its 4.weight is not among the saved weights"),
        (lambda: mlp()[:3].append(nn.Linear(16, 3, bias=False)), "it has no 3.bias"),
        (lambda: smaller(mlp(), budget=0.8), "compressed already"),
    ],
)
def test_another_model_is_refused_with_the_first_difference(build, message, folder):
    before = copy.deepcopy(model := build())
    with pytest.raises(UserError, match=f"does not fit this Sequential: .*{message}"):
        load(folder, model)
    assert_same(model, before)


def test_wrong_arguments(folder):
    for call, message in [
        (lambda: load(mlp(), folder), "folder must be a path, not a Sequential"),
        (lambda: save(folder, mlp()), "must be a torch.nn.Module"),
        (lambda: load(folder, mlp), "not a function"),
        (lambda: load(folder / "none", mlp()), "Cannot read .*Give a folder that bayesnas.save"),
        (lambda: load(folder, mlp().to("meta")), "meta device"),
        (lambda: load(folder, nn.LazyLinear(3)), "run the model once"),
        (lambda: save(mlp(), folder / PLAN), "Cannot save to"),
    ]:
        with pytest.raises(UserError, match=message):
            call()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"", "not a valid plan"),
        (b"\xff\x00\x80", "not a valid plan"),
        (b"[" * 100_000, "not a valid plan"),
        (b'{"week": 1}', "bayesnas.save did not write it"),
        (b'{"bayesnas_format": 2}', "format 2, not 1; upgrade"),
        (b'{"bayesnas_format": 1}', "choices is missing"),
    ],
    ids=range(6),
)
def test_a_file_that_is_no_plan(text, message, folder):
    (folder / PLAN).write_bytes(text)
    with pytest.raises(UserError, match=message):
        load(folder, mlp())


CONSTANT = {"shape": [10**6, 10**6], "follows": [], "results": None}


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"kept": []}, "plan.kept must be an object"),
        ({"kept": {"0.weight": {"-1": [0]}}}, "plan.kept.0.weight.-1 is unknown"),
        ({"kept": {"0.weight": {"0": [0, -1]}}}, r"0\[1\] is out of range"),
        ({"kept": {"0.weight": {"0": [True]}}}, "must be a whole number"),
        ({"kept": {"0.weight": {"0": [1, 1]}}}, "indices of 0.weight must rise"),
        ({"kept": {"0.weight": {"0": [99]}}}, "too small for the indices"),
        ({"sizes": {"0.in_features": "4"}}, "must be a whole number or a list"),
        ({"sizes": {"0._parameters": []}}, "no size named 0._parameters"),
        ({"sizes": {"forward.__globals__.x": 1}}, "no size named forward"),
        ({"constants": {"2": CONSTANT}}, "lack the constant that the plan has for 2"),
        ({"features": {"9": [0]}}, "it has no module 9"),
        ({"biases": ["0"]}, "0 is not a linear layer or convolution without a bias"),
        ({"plain": ["0"]}, "0 has no weight norm"),
        ({"run": "print(1)"}, "plan.run is unknown"),
    ],
)
def test_a_plan_with_wrong_entries_even_if_the_checksum_agrees(entries, message, folder):
    data = json.loads((folder / PLAN).read_text())
    (folder / PLAN).write_text(json.dumps(data | {"plan": data["plan"] | entries}))
    with pytest.raises(UserError, match=message):
        checksum = Manifest.read(folder / PLAN).checksum()
        weights = {name: x.clone() for name, x in load_file(folder / WEIGHTS).items()}
        write_tensors(folder / WEIGHTS, weights, checksum)
        load(folder, mlp())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_plan_may_be_reformatted(encoding, folder, small):
    text = json.dumps(json.loads((folder / PLAN).read_text()), indent=4, sort_keys=True)
    (folder / PLAN).write_text(text, encoding, newline="\r\n")
    assert_same(load(folder, mlp()), small)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (Path.unlink, "is missing"),
        (lambda file: os.truncate(file, 700), "is damaged"),
        (lambda file: file.write_bytes(file.read_bytes()[:-1] + b"\x55"), "their checksum"),
        (lambda file: save_file(mlp().state_dict(), file), "not saved with the plan beside it"),
    ],
)
def test_damaged_weights(damage, message, folder):
    damage(folder / WEIGHTS)
    with pytest.raises(UserError, match=f"{WEIGHTS} .*{message}"):
        load(folder, mlp())


@pytest.mark.parametrize("name", [PLAN, WEIGHTS])
def test_a_file_of_the_users_is_not_replaced(name, tmp_path):
    save_file(mlp().state_dict(), tmp_path / name)
    before = contents(tmp_path)
    with pytest.raises(UserError, match=f"{name} is damaged, or bayesnas.save did not write it"):
        save(mlp(), tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("failing", ["fsync", PLAN, WEIGHTS])
def test_a_save_that_fails_leaves_the_earlier_one(failing, folder, monkeypatch):
    def fail_for(step, original):
        def call(first, *others):
            if step(first) == failing:
                raise OSError(errno.ENOSPC, "No space left on device")
            return original(first, *others)

        return call

    (folder / "notes.txt").write_text("mine")
    before = contents(folder)
    monkeypatch.setattr(os, "fsync", fail_for(lambda _: "fsync", os.fsync))
    monkeypatch.setattr(Path, "replace", fail_for(lambda file: file.name, Path.replace))
    with pytest.raises(UserError, match="No space left"):
        save(mlp(), folder)
    assert contents(folder) == before


def test_state_that_would_need_a_pickle(folder):
    class Noted(nn.Linear):
        def get_extra_state(self):
            return {"note": object()}

    before = contents(folder)
    with pytest.raises(UserError, match="_extra_state is not a plain tensor"):
        save(Noted(2, 2), folder)
    assert contents(folder) == before
