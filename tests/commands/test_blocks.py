import json

import numpy as np
import pytest
import torch

import bayesnas
from bayesnas.train import build
from tests.commands.cli import command, refusal

SHORT = "space=blocks", "cycles=2", "curvature_samples=64", "batch_size=32", "calibration=0"


def result(run):
    return json.loads((run / "result.json").read_text())


def test_one_command_ends_with_files_that_predict_and_compress_take(tmp_path, capsys):
    run, options = tmp_path / "run", ("dataset=digits", "epochs=2", "budget.macs=20000")
    shipping = "onnx=true", "quantize=int8", "baseline=false"
    assert command("search", *SHORT, *options, *shipping, f"out={run}") == 0
    found = result(run)
    assert found["macs"] <= 20_000 and found["onnx"]["quantize"] == "int8"
    assert min(found["test_accuracy"], found["onnx"]["test_accuracy"]) > 0.85
    assert bayesnas.load(run, build(run))(torch.zeros(2, 1, 8, 8)).shape == (2, 10)
    capsys.readouterr()
    assert command("predict", f"run={run}") == 0
    assert json.loads(capsys.readouterr().out)["accuracy"] == found["test_accuracy"]
    options = f"model.name={run}", "epochs=0", "curvature_samples=64", "calibration=0"
    assert command("compress", "model=run", *options, f"out={tmp_path / 'cut'}") == 0
    assert result(tmp_path / "cut")["dense"]["test_accuracy"] == found["test_accuracy"]


def test_a_table_of_values_is_searched_beside_a_plain_network_and_trained_afresh(tmp_path, capsys):
    rows = np.random.default_rng(0).normal(size=(600, 5)) * [1, 100, 0.01, 1, 1]
    rows[:, 4] = 1000 + 50 * np.abs(rows[:, 0]) + rows[:, 1] / 2
    np.savetxt(file := tmp_path / "t.csv", rows, delimiter=",", header="a,b,c,d,price", comments="")
    data = "dataset=table", f"dataset.path={file}", "dataset.targets=[price]", "loss=mse"
    run, again = tmp_path / "run", tmp_path / "again"
    assert command("search", *SHORT, *data, "epochs=6", "budget.params=400", f"out={run}") == 0
    assert "searched" in (shown := capsys.readouterr().out) and "plain" in shown
    found = result(run)
    assert found["validation_r2"] >= found["rival"]["validation_r2"] and found["test_r2"] > 0.9
    assert found["rival"]["params"] == build(run / "rival").architecture.sizes()["params"] <= 400
    outputs = torch.export.load(run / "model.pt2").module()(torch.tensor(rows[:, :4]).float())
    assert outputs.mean().item() == pytest.approx(rows[:, 4].mean(), abs=10)

    assert command("train", f"arch={run}", "epochs=6", "batch_size=32", f"out={again}") == 0
    assert result(again)["params"] == found["params"] and result(again)["test_r2"] > 0.9
    capsys.readouterr()
    assert "are for a table" in refusal(capsys, "train", f"arch={run}", "dataset=digits")
    assert "chain of blocks" in refusal(capsys, "train", f"arch={run}", "drop_path=0.1")
