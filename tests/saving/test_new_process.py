"""Results are read where nothing of the run that made them is left."""

import subprocess
import sys

import pytest
import torch

from bayesnas import load, save
from bayesnas.compress import compress
from tests.commands.cli import ROOT

pytest.importorskip("transformers")

from tests.saving.families import FAMILIES, logits

CUT = {"epochs": 0, "cycles": 1, "multiple": 1}


def run_python(*arguments):
    done = subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def note_outputs(model, batch, folder):
    with torch.no_grad():
        torch.save((batch, logits(model, batch)), folder / "expected.pt")


def load_and_train(folder, build):
    model, (batch, expected) = load(folder, build()), torch.load(f"{folder}/expected.pt")
    with torch.no_grad():
        assert logits(model, batch).equal(expected), folder
    optimizer, losses = torch.optim.Adam(model.parameters(), 1e-3), []
    for _ in range(3):
        torch.manual_seed(0)  # the same dropout at each step
        losses.append((logits(model.train(), batch) - 1).square().mean())
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0], folder


def test_ten_families_load_give_equal_outputs_and_train_on(tmp_path):
    for name, (build, draw) in FAMILIES.items():
        result = compress(build().eval(), [draw()], budget=0.6, **CUT)
        assert result.params < result.dense.params
        if name == "residual":
            result = compress(result.model, [draw()], budget=0.6, **CUT)
        save(result.model, tmp_path / name)
        note_outputs(result.model, draw(), tmp_path / name)
    assert run_python("-m", __name__, tmp_path) == list(FAMILIES)


if __name__ == "__main__":
    for family, (dense, _) in FAMILIES.items():
        load_and_train(f"{sys.argv[1]}/{family}", dense)
        print(family)
