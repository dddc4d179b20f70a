"""Runs that were stored at format 1 keep opening. Never regenerate these files: add new ones."""

import json
import shutil
from pathlib import Path
from unittest import mock

import pytest
import yaml
from safetensors.torch import load_file

from bayesnas.compress.format1 import OtherUnits
from bayesnas.compress.pipeline import Compression
from bayesnas.graph.compare import difference
from tests.commands.cli import ROOT, command

STORED = ROOT / "tests/stored/format-1"


def arguments_of(config, prefix=""):
    """Every setting is spelled out, so that a later change of defaults makes no other run."""
    for key, value in config.items():
        if prefix + key in ("dataset.name", "space.name", "model.kind"):
            yield f"{prefix[:-1]}={value}"
        elif isinstance(value, dict):
            yield from arguments_of(value, f"{prefix}{key}.")
        elif key not in ("command", "inputs_sha256"):
            yield f"{prefix}{key}={json.dumps(value)}"


@pytest.fixture
def run_again(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))

    def run(folder):
        config = yaml.safe_load((STORED / folder / "config.yaml").read_text())
        uncalibrated = [] if config["command"] == "search" else ["calibration=0"]
        return command(config["command"], *arguments_of(config), *uncalibrated)

    return run


@pytest.mark.parametrize("name", ["search", "train", "compress"])
def test_a_stopped_run_resumes(name, run_again, capsys):
    assert run_again(f"{name}-stopped") == 0
    assert f"Resuming {name}-stopped at step 6" in capsys.readouterr().err


def test_a_finished_run_is_read_and_scores_as_it_did(run_again, capsys):
    assert run_again("compress-finished") == 0
    assert "is finished" in capsys.readouterr().out
    assert command("predict", "run=compress-finished") == 0
    stored = json.loads((STORED / "compress-finished/result.json").read_text())
    assert json.loads(capsys.readouterr().out)["loss"] == pytest.approx(stored["test_loss"], 1e-4)


COMPRESSIONS = sorted(file.parent.name for file in STORED.glob("compress-*/command.txt"))


@pytest.mark.parametrize("folder", COMPRESSIONS)
def test_a_stopped_compression_goes_on_from_the_network_that_it_had(folder, run_again, capsys):
    """Each has cuts that were a rewritten graph's, some of which its class does not tolerate."""
    stopped, resumed, load = (
        load_file(STORED / folder / "stopped.safetensors"),
        [],
        Compression._load,
    )

    def watched(self, state):
        load(self, state)
        self.reduction.gated.active = True
        resumed.append(self.reduction.gated.eval()(stopped["inputs"]))

    arguments = (STORED / folder / "command.txt").read_text().split()
    with mock.patch.object(Compression, "_load", watched):
        assert command("compress", *arguments, f"out={folder}") == 0
    assert "Resuming" in (log := capsys.readouterr().err) and "starts again" not in log
    assert difference(resumed[0], stopped["outputs"]) < 2e-3
    result = json.loads(Path(folder, "result.json").read_text())
    budget = yaml.safe_load((STORED / folder / "config.yaml").read_text())["budget"]["macs"]
    assert result["macs"] <= (budget or 0.99) * result["dense"]["macs"]


def test_a_stopped_compression_whose_units_cannot_be_matched_keeps_its_dense_model(
    run_again, capsys
):
    folder = "compress-residual-pruning"
    arguments = (STORED / folder / "command.txt").read_text().split()
    with mock.patch("bayesnas.compress.pipeline.migrated", side_effect=OtherUnits):
        assert command("compress", *arguments, f"out={folder}") == 0
    assert "pruning starts again" in capsys.readouterr().err
    before, after = (
        load_file(STORED / folder / "checkpoint.safetensors"),
        Path(folder, "dense.safetensors"),
    )
    assert load_file(after)["head.weight"].equal(before["teacher.head.weight"])
