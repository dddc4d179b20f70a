"""Runs that were stored at format 1 keep opening. Never regenerate these files: add new ones."""

import json
import shutil

import pytest
import yaml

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
