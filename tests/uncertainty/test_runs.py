"""Calibration in a run's folder."""

import json
import shutil
from functools import partial
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from bayesnas.models.architecture import Architecture
from bayesnas.models.links import Layout, Link
from bayesnas.uncertainty import calibration, laplace
from bayesnas.uncertainty.stored import FILE
from tests.commands.cli import ROOT, command, refusal

TINY = ["model=lenet300", "dataset=digits", "dense.epochs=2", "epochs=1", "cycles=1"]


def result_of(run):
    return json.loads((run / "result.json").read_text())


def compress_at_a_fixed_scale(run):
    """So short a run is not overconfident, and would get a scale of zero."""
    with mock.patch.object(calibration, "laplace", partial(laplace, scale=0.5)):
        assert command("compress", *TINY, f"out={run}") == 0


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    run = tmp_path_factory.mktemp("runs") / "lenet"
    compress_at_a_fixed_scale(run)
    return run


@pytest.fixture
def unfinished(finished, tmp_path):
    """Trained to its end, so that the same command only stores and calibrates."""
    ignored = shutil.ignore_patterns("result.json", "report.html", FILE)
    return shutil.copytree(finished, tmp_path / "run", ignore=ignored)


def test_the_report_and_predict_agree_with_the_result(finished, capsys):
    result, page = result_of(finished), (finished / "report.html").read_text()
    point, posterior = (result["calibration"][side] for side in ("point", "posterior"))
    assert point["log_likelihood"] == pytest.approx(-result["test_loss"], rel=1e-5)
    assert sum(posterior["bins"]["count"]) == 360
    assert 'alt="reliability"' in page and f"{posterior['log_likelihood']:.4f}" in page
    capsys.readouterr()
    assert command("predict", f"run={finished}", "posterior=true", "batch_size=100") == 0
    loss = json.loads(capsys.readouterr().out)["loss"]
    assert loss == pytest.approx(-posterior["log_likelihood"], rel=1e-4)
    assert loss != pytest.approx(result["test_loss"], rel=1e-2)


def test_the_same_run_gives_the_same_posterior(finished, unfinished):
    compress_at_a_fixed_scale(unfinished)
    assert result_of(unfinished)["calibration"] == result_of(finished)["calibration"]
    assert (unfinished / FILE).read_bytes() == (finished / FILE).read_bytes()


@pytest.mark.parametrize(("mishap", "status"), [(MemoryError, 0), (KeyboardInterrupt, 130)])
def test_a_mishap_leaves_the_run_finished(mishap, status, finished, unfinished, capsys):
    with mock.patch.object(calibration, "laplace", side_effect=mishap):
        assert command("compress", *TINY, f"out={unfinished}") == status
    assert result_of(unfinished)["test_loss"] == result_of(finished)["test_loss"]
    assert ("MemoryError" in (unfinished / "report.html").read_text()) == (status == 0)
    capsys.readouterr()
    assert "not calibrated" in refusal(capsys, "predict", f"run={unfinished}", "posterior=true")


def test_another_networks_posterior_is_refused(finished, unfinished, capsys):
    variances = {name: value[:1] for name, value in load_file(finished / FILE).items()}
    save_file(variances, unfinished / FILE, {"draws": "16"})
    assert "another model" in refusal(capsys, "predict", f"run={unfinished}", "posterior=true")


def test_a_posterior_of_format_1_still_opens(capsys):
    run = ROOT / "tests/stored/format-1/compress-finished"
    assert command("predict", f"run={run}", "posterior=true") == 0
    wanted = -result_of(run)["calibration"]["posterior"]["log_likelihood"]
    assert json.loads(capsys.readouterr().out)["loss"] == pytest.approx(wanted, rel=1e-5)


def test_a_loaded_export_has_a_posterior(finished):
    model, batches = torch.export.load(finished / "model.pt2").module(), []
    batches.append((images := torch.rand(8, 1, 8, 8), model(images).argmax(1)))
    posterior = laplace(model, batches, batches, scale=1e-4)
    assert len(posterior.correlations) == 3
    outputs = posterior.outputs(images)
    torch.testing.assert_close(outputs.mean(0), model(images), rtol=0, atol=0.01)
    assert outputs.std(0).min() > 0


@pytest.mark.parametrize(
    ("validation", "macs", "samples", "reason"),
    [(None, 1, None, "no validation data"), (100, 10**9, None, "too much"), (100, 1, 0, None)],
)
def test_it_is_left_out_if_it_cannot_be_had(validation, macs, samples, reason):
    loaders = mock.Mock(validation=validation and mock.Mock(targets=range(validation)))
    loaders.train.targets = range(2000)
    added = calibration.calibrate(None, loaders, None, macs, 1, samples)
    assert reason in added["no_calibration"] if reason else added == {}


def test_a_trained_cell_is_calibrated(tmp_path):
    links, arch = (Link("max_pool_3x3", 0, 2), Link("skip_connect", 1, 2)), tmp_path / "cells.json"
    arch.write_text(
        Architecture({"normal": links, "reduction": links}, Layout((1, 8, 8), 10, 3, 4)).to_json()
    )
    small = "dataset=digits", "dataset.limit=128", "epochs=1"
    assert command("train", f"arch={arch}", *small, f"out={tmp_path / 'run'}") == 0
    assert 'alt="reliability"' in (tmp_path / "run/report.html").read_text()
