"""Masks, values and several labels, from files to a run and back through `predict`."""

import csv
import json

import numpy as np
import pytest
import torch
from PIL import Image

import bayesnas
from bayesnas.compress.command_settings import CompressCommand, Model
from bayesnas.compress.sources import Sources
from bayesnas.data.settings import Data
from tests.commands.cli import refusal
from tests.compress.own import regressor
from tests.compress.test_command import result_of
from tests.compress.test_sources import saved
from tests.data.files import scenes
from tests.predict.test_command import printed

OWN = "model=tests.compress.own"
BRIEF = "epochs=1", "cycles=2", "multiple=1", "batch_size=8", "budget.macs=0.7", "device=cpu"
X = np.random.default_rng(0).normal(size=(200, 4)) * [1, 10, 100, 1] + [0, 50, 0, 0]
SCALES = "built_in", "built_in_targets"
PRICES = 3e5 + 2e4 * X[:, 0] - 1e3 * X[:, 1]


def test_masks_are_judged_by_mean_iou_and_the_files_take_other_sizes(tmp_path, capsys):
    onnxruntime = pytest.importorskip("onnxruntime")
    data = "dataset=masks", f"dataset.path={scenes(tmp_path / 'scenes', 40)}", "dataset.flip=true"
    options = f"{OWN}:segmenter", "dense.epochs=8", "onnx=true"
    result = result_of(run := tmp_path / "run", *data, *options, *BRIEF)
    assert result["start"]["ignored"].startswith("the label 3")
    assert result["verdict"]["measure"] == "mean IoU"
    assert result["verdict"]["after"] == pytest.approx(result["validation_mean_iou"])
    assert result["test_mean_iou"] > 0.9
    assert result["onnx"]["test_mean_iou"] == pytest.approx(result["test_mean_iou"], abs=1e-3)
    session = onnxruntime.InferenceSession(run / "model.onnx")
    assert session.run(None, {"inputs": np.zeros((1, 3, 40, 10), "f")})[0].shape == (1, 3, 40, 10)

    scores = json.loads(printed(capsys, f"run={run}"))
    assert scores["mean_iou"] == pytest.approx(result["test_mean_iou"], abs=1e-3)
    large = scenes(tmp_path / "large", 1, (96, 50))
    assert "give out=" in refusal(capsys, "predict", f"run={run}", f"files={large / 'images'}")
    printed(capsys, f"run={run}", f"files={large / 'images'}", f"out={tmp_path / 'found'}")
    found, true = (np.array(Image.open(x / "0.png")) for x in (tmp_path / "found", large / "masks"))
    assert (found == true)[true < 3].mean() > 0.9


def test_a_single_output_segments_white_on_black(tmp_path):
    data = "dataset=masks", f"dataset.path={scenes(tmp_path / 'a', 40, labels=(0, 255, 0, 0))}"
    model = f"{OWN}:segmenter", "model.arguments={outputs:1}", "dense.epochs=8"
    assert result_of(tmp_path / "run", *data, *model, *BRIEF)["test_mean_iou"] > 0.9


def test_a_table_of_prices_is_predicted_in_its_own_unit(tmp_path, capsys):
    with (file := tmp_path / "houses.csv").open("w", newline="") as opened:
        rows = [[n, *x, price] for n, (x, price) in enumerate(zip(X, PRICES, strict=True))]
        csv.writer(opened).writerows([["id", "a", "b (m²)", "c", "d", "=price <b>"], *rows])
    data = "dataset=table", f"dataset.path={file}", "dataset.targets=[=price <b>]", "loss=mse"
    result = result_of(run := tmp_path / "run", *data, f"{OWN}:regressor", "dense.epochs=4", *BRIEF)
    assert result["test_r2"] > 0.95 and result["start"]["columns"] == "a, b (m²), c, d"
    assert "<b>" not in (run / "report.html").read_text("utf-8")
    extra = {"about.json": ""}
    file_model = torch.export.load(run / "model.pt2", extra_files=extra).module()
    about, inputs = json.loads(extra["about.json"]), torch.tensor(X).float()
    before, after = ({k: torch.tensor(v) for k, v in about[x].items()} for x in SCALES)
    outputs = bayesnas.load(run, regressor())((inputs - before["mean"]) / before["std"])
    torch.testing.assert_close(outputs * after["std"] + after["mean"], file_model(inputs))
    scores = json.loads(printed(capsys, f"run={run}"))
    assert scores["rmse"] == pytest.approx(result["test_rmse"], rel=1e-3)
    header, *rows = csv.reader(printed(capsys, f"run={run}", f"files={file}").splitlines())
    assert header == ["file", "'=price <b>"]
    assert [float(row[1]) for row in rows] == pytest.approx(PRICES, rel=0.05)


def test_arrays_with_several_labels(tmp_path, capsys):
    np.savez(file := tmp_path / "a.npz", x_train=X, y_train=X[:, [0, 2, 3]] > 0)
    np.savez(tmp_path / "new.npz", x=[[2.0, 50, -200, 2]])
    data = "dataset=arrays", f"dataset.path={file}", "loss=bce"
    model = f"{OWN}:regressor", "model.arguments={outputs:3}", "dense.epochs=6"
    result = result_of(run := tmp_path / "run", *data, *model, *BRIEF)
    assert result["test_average_precision"] > 0.95 and result["test_f1"] > 0.85
    _, row = csv.reader(printed(capsys, f"run={run}", f"files={tmp_path / 'new.npz'}").splitlines())
    assert [round(float(chance)) for chance in row[1:]] == [1, 0, 1]


@pytest.mark.parametrize("standardised", [False, True])
def test_given_weights_get_inputs_and_targets_as_they_were_trained_on(standardised, tmp_path):
    targets, model = 7 + 3 * X[:, 0] + X[:, 1], regressor()
    np.savez(tmp_path / "a.npz", x_train=X, y_train=targets)
    x, y = ((v - v.mean(0)) / v.std(0) if standardised else v for v in (X, targets))
    with torch.no_grad():
        hidden = torch.cat([model[:2](torch.tensor(x).float()), torch.ones(200, 1)], 1).double()
        fitted = torch.linalg.lstsq(hidden, torch.tensor(y)[:, None], driver="gelsd").solution
        model[2].weight.copy_(fitted[:-1].t())
        model[2].bias.copy_(fitted[-1])
    given = Model("own", "tests.compress.own:regressor", saved(model, tmp_path))
    settings = CompressCommand(model=given, dataset=Data("arrays", tmp_path / "a.npz"), loss="mse")
    start = Sources(settings).starting_point(torch.device("cpu"))
    assert start.facts["inputs"] == ("each column standardised" if standardised else "as they are")
    assert (start.dataset.target_scale is not None) == standardised


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (f"{OWN}:segmenter model.arguments={{outputs:2}}", "2 outputs, but the masks have 4"),
        ("model=lenet300", "must return shape [batch, classes, 16, 24]"),
        (f"{OWN}:network dataset=digits dataset.path=null loss=mse", "has classes"),
        (f"{OWN}:network loss=dice", "loss=dice is unknown"),
    ],
)
def test_a_mistake_gets_one_line(arguments, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    data = "dataset=masks", f"dataset.path={scenes(tmp_path / 'scenes', 12)}"
    assert cause in refusal(capsys, "compress", *data, *arguments.split())
