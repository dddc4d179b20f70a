"""Runs that version 0.1 stored keep opening. Never regenerate these files: add new ones."""

import hashlib
import json
import shutil

import pytest
import yaml

from bayesnas.identify.equations.examples import simulate
from bayesnas.identify.table import fingerprint
from tests.commands.cli import ROOT, command

STORED = ROOT / "tests/stored/format-1"
PLANT = STORED / "identify-stopped/plant.csv"
SMALL = "hidden=[2] lags=2 restarts=1 horizon=20 cycles=4"
DYNAMICS = [
    *("task=dynamics", f"dataset.path={PLANT}", "inputs=[u]", "outputs=[y]"),
    *("dataset.validation=0.5", *(f"dynamics.{setting}" for setting in SMALL.split())),
]


def copy_of(name, tmp_path):
    """A run records where its table lies, which depends on the checkout."""
    folder = shutil.copytree(STORED / name, tmp_path / name)
    config = yaml.safe_load((folder / "config.yaml").read_text())
    config["dataset"]["path"] = config["dataset"]["path"] and str(PLANT)
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    return folder


def test_a_stopped_run_ends_as_the_unbroken_one_did(tmp_path, capsys):
    folder = copy_of("identify-stopped", tmp_path)
    assert command("identify", *DYNAMICS, f"out={folder}") == 0
    log = capsys.readouterr().err
    assert "at step 23" in log and "cycle 3" in log and "cycle 2" not in log
    ours, theirs = (
        json.loads((run / "result.json").read_text())
        for run in (folder, STORED / "identify-finished")
    )
    assert ours["rmse"] == pytest.approx(theirs["rmse"], rel=1e-6)
    assert ours["support"] == theirs["support"]


@pytest.mark.parametrize(
    ("name", "arguments", "shown"),
    [
        ("identify-finished", DYNAMICS, "0.05563 on the test rows"),
        ("identify-equations", ["dataset.name=lotka_volterra"], "-0.9*x*y + 1.3*x"),
    ],
    ids=["dynamics", "equations"],
)
def test_a_finished_run_is_shown(name, arguments, shown, tmp_path, capsys):
    folder = copy_of(name, tmp_path)
    if name == "identify-equations":  # the last bits of simulated data differ between machines
        config = yaml.safe_load((folder / "config.yaml").read_text())
        columns = simulate("lotka_volterra", 0).columns
        config["inputs_sha256"] = hashlib.sha256(fingerprint(columns).encode()).hexdigest()
        (folder / "config.yaml").write_text(yaml.safe_dump(config))
    assert command("identify", *arguments, f"out={folder}") == 0
    printed = capsys.readouterr().out
    assert "is finished" in printed and shown in printed
