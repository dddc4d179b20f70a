import json

import pytest
import torch
from torch.testing import assert_close

from bayesnas.engine.hardware import Hardware
from bayesnas.settings import Training
from tests.commands.cli import TINY_COMPRESS, TINY_SEARCH, command, python

TORCHRUN = (
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--local-addr=127.0.0.1",
    "--nproc-per-node=2",
)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("search", TINY_SEARCH), ("compress", [*TINY_COMPRESS, "dense.epochs=6"])],
)
def test_two_ranks_measure_as_one_and_end_with_one_network(name, arguments, tmp_path):
    options = *arguments, "curvature=exact", "device=cpu", f"out={tmp_path / 'run'}"
    job = python(*TORCHRUN, "-m", "tests.commands.ranks", tmp_path, name, *options)
    assert job.returncode == 0, job.stderr
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1))
    assert_close(first["network"], second["network"], rtol=0, atol=0)
    assert_close(first["reduced"], second["reduced"], rtol=0, atol=0)
    assert len(first["reduced"]) > 1
    for reduced, alone in zip(first["reduced"], first["alone"], strict=True):
        assert_close(reduced, alone, rtol=1e-4, atol=1e-7 * alone.max().item())
    assert len(list((tmp_path / "run" / "tensorboard").iterdir())) == 1


def test_the_devices_setting_starts_the_ranks_and_leaves_one_folder(searched, tmp_path):
    options = f"arch={searched}", "devices=2", "device=cpu", "epochs=3", "batch_size=64", "lr=0.1"
    job = python("-m", "bayesnas.train", *options, "calibration=0", cwd=tmp_path)
    assert job.returncode == 0, job.stderr
    (result,) = tmp_path.glob("*/*/result.json")
    assert [path.name for path in tmp_path.iterdir()] == ["runs"]
    assert json.loads(result.read_text())["test_accuracy"] > 0.8


def test_a_sweep_gives_each_job_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert command("search", "--multirun", *TINY_SEARCH, "cycles=1", "budget.params=0.4,0.7") == 0
    sizes = [json.loads(file.read_text())["params"] for file in tmp_path.glob("runs/*/result.json")]
    assert max(sizes) / min(sizes) == pytest.approx(0.7 / 0.4, rel=0.05)


def test_a_slurm_allocation_does_not_become_ranks(monkeypatch):
    for name, value in {"NTASKS": "4", "JOB_NAME": "job", "PROCID": "0", "LOCALID": "0"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert Hardware(Training(device="cpu")).ranks == 1
