"""`python -m bayesnas.identify task=dynamics`, from the file to the exported model."""

import json
import signal
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch

from bayesnas.identify.simulation_table import read_runs
from bayesnas.runs.monitor import Monitor
from tests.commands.cli import command, refusal
from tests.identify.test_dynamics import system

SMALL = "model=lstm hidden=[2] lags=2 restarts=1 horizon=20 cycles=3"


def arguments(folder, out):
    return [
        *("task=dynamics", f"dataset.path={folder / 'plant.csv'}", f"out={folder / out}"),
        *("inputs=[u]", "outputs=[y]", "dataset.validation=0.5"),
        *(f"dynamics.{setting}" for setting in SMALL.split()),
    ]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dynamics")
    pd.DataFrame(system(160)).to_csv(folder / "plant.csv", index=False)
    assert command("identify", *arguments(folder, "run")) == 0
    return folder


def test_a_run_reports_its_error_lags_and_band(folder):
    result = json.loads((folder / "run/result.json").read_text())
    table = pd.read_csv(folder / "run/simulation.csv")
    np.testing.assert_allclose(table["measured"], system(160)["y"][120:])
    assert result["rmse"] == pytest.approx(np.mean((table.measured - table.simulated) ** 2) ** 0.5)
    assert result["rmse"] < 0.1 and 2 in result["lags"]["u"]
    page = (folder / "run/report.html").read_text()
    assert "lags that matter" in page and '<img alt="free run with its 95% band"' in page


def test_the_exported_step_repeats_the_simulation(folder):
    extra = {"about.json": ""}
    step = torch.export.load(folder / "run/model.pt2", extra_files=extra).module()
    about, table = json.loads(extra["about.json"]), system(160)
    u, y = (torch.tensor(table[name])[None, :, None] for name in ("u", "y"))
    past = y[:, 118:120].repeat(about["members"], 1, 1, 1)
    memory, simulated = past.new_zeros(about["members"], 1, about["memory"]), []
    for t in range(120, 160):
        output, memory = step(u[:, t - 2 : t + 1], past, memory)
        past = torch.cat([past[:, :, 1:], output[:, :, None]], 2)
        simulated.append(output.mean().item())
    np.testing.assert_allclose(simulated, pd.read_csv(folder / "run/simulation.csv")["simulated"])


def test_a_stopped_run_resumes_to_the_same_result(folder):
    def interrupt(monitor, step, total):
        if step == 21:
            signal.raise_signal(signal.SIGTERM)

    with mock.patch.object(Monitor, "progress", interrupt):
        assert command("identify", *arguments(folder, "again")) != 0
    assert command("identify", *arguments(folder, "again")) == 0
    assert "Resuming" in (folder / "again/log.txt").read_text()
    assert len({(folder / run / "simulation.csv").read_text() for run in ("run", "again")}) == 1


def test_a_windows_file_with_odd_names_is_read_and_the_names_stay_text(tmp_path):
    table = pd.DataFrame(system(160)).rename(columns={"u": "Temp (°C)", "y": "=1+1"})
    table.to_csv(tmp_path / "plant.csv", sep=";", decimal=",", encoding="cp1252", index=False)
    odd = "inputs=[Temp (°C)]", "outputs=[=1+1]", "dataset.encoding=cp1252", "dynamics.cycles=1"
    assert command("identify", *arguments(tmp_path, "run"), *odd) == 0
    written = pd.read_csv(tmp_path / "run/simulation.csv")
    assert set(written["output"]) == {"'=1+1"}
    np.testing.assert_allclose(written["measured"], table["=1+1"][120:])
    assert [name for name, _ in read_runs(tmp_path / "run")] == ["=1+1"]


def test_mistakes_get_one_line_and_no_folder(folder, capsys):
    assert "dataset.path" in refusal(capsys, "identify", "task=dynamics", "dataset.name=lorenz")
    line = refusal(capsys, "identify", *arguments(folder, "bad"), "dynamics.test=0.95")
    assert "y has 8 rows to train on" in line and not (folder / "bad").exists()
