"""Runs that are killed, stopped, starved or damaged."""

import errno
import os
import random
import shutil
import signal
import threading
from multiprocessing import get_context
from unittest import mock

import pytest
import torch
from filelock import FileLock
from safetensors.torch import load_file, save_file

from bayesnas.engine.trainer import Trainer
from bayesnas.runs import monitor
from bayesnas.runs.folder import RunFolder
from bayesnas.runs.monitor import CHECKPOINT, Monitor
from tests.commands.cli import TINY_COMPRESS, TINY_SEARCH, command, refusal

STEPS = 12


def arguments_for(name, searched):
    sizes = ["dataset.limit=96", "batch_size=16", "epochs=2"]
    own = {
        "search": TINY_SEARCH,
        "train": [f"arch={searched}", "calibration=0"],
        "compress": TINY_COMPRESS,
    }
    return [*own[name], *sizes]


def outcome(run):
    state = load_file(run / CHECKPOINT)
    del state["seconds"]
    return state


def die_soon_after(step, delay, name, arguments):
    def die(*_):
        os.kill(os.getpid(), signal.SIGKILL)

    def progress(self, now, total):
        if now >= step:
            threading.Timer(delay, die).start()

    monitor.CHECKPOINT_SECONDS, Monitor.progress, RunFolder.finish = 0, progress, die
    command(name, *arguments)


@pytest.mark.parametrize("name", ["search", "train", "compress"])
def test_a_run_killed_ten_times_ends_as_an_unbroken_one(name, searched, tmp_path):
    arguments, whole, broken = (
        arguments_for(name, searched),
        tmp_path / "whole",
        tmp_path / "broken",
    )
    # Forking from a server that has done the imports saves seconds at each start.
    processes = get_context("forkserver")
    processes.set_forkserver_preload([__name__, "torch._dynamo", "sklearn.datasets", "numba"])
    moments = random.Random(0)
    for step in sorted(moments.choices(range(1, STEPS), k=10)):
        job = step, moments.uniform(0, 0.1), name, [*arguments, f"out={broken}"]
        process = processes.Process(target=die_soon_after, args=job)
        process.start()
        process.join()
        assert process.exitcode == -signal.SIGKILL
    assert outcome(broken)["step"] > STEPS / 2

    for run in (whole, broken):
        assert command(name, *arguments, f"out={run}") == 0
    torch.testing.assert_close(outcome(broken), outcome(whole), rtol=0, atol=0)
    if name != "compress":
        assert len({(run / "architecture.json").read_text() for run in (whole, broken)}) == 1


def stop(run, number=signal.SIGTERM, step=2):
    def signal_once(self, now, total):
        if now == step:
            os.kill(os.getpid(), number)

    with mock.patch.object(Monitor, "progress", signal_once):
        return command("search", *TINY_SEARCH, f"out={run}")


@pytest.fixture(scope="module")
def stopped_once(tmp_path_factory):
    run = tmp_path_factory.mktemp("stopped")
    assert stop(run) == 130
    return run


@pytest.fixture
def stopped(stopped_once, tmp_path, capsys):
    capsys.readouterr()
    return shutil.copytree(stopped_once, tmp_path / "run")


def test_sigterm_and_ctrl_c_save_and_the_same_command_resumes(stopped, searched):
    assert outcome(stopped)["step"] == 3
    assert stop(stopped, signal.SIGINT, step=5) == 130
    assert outcome(stopped)["step"] == 6
    assert command("search", *TINY_SEARCH, f"out={stopped}") == 0
    torch.testing.assert_close(outcome(stopped), outcome(searched), rtol=0, atol=0)


def exhaust_memory(*_):
    torch.empty(2**60, dtype=torch.uint8)


def poison(trainer, batch):
    return batch.run(trainer.model).sum() * torch.nan, None, 1


NAN = torch.full((3, 40), torch.nan)
FULL = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize(
    ("mishap", "message"),
    [
        (mock.patch("os.fsync", side_effect=FULL), "No space left"),
        (
            mock.patch("torch.utils.tensorboard.SummaryWriter.flush", side_effect=FULL),
            "No space left",
        ),
        (mock.patch.object(Trainer, "figures", exhaust_memory), "Out of memory"),
        (mock.patch.object(Trainer, "figures", poison), "not finite"),
        (
            mock.patch(
                "bayesnas.search.candidates.gate_curvature", return_value={"gate.weight": NAN}
            ),
            "curvature is not finite",
        ),
    ],
)
def test_a_mishap_is_named_and_leaves_the_checkpoint(mishap, message, stopped, capsys):
    before = (stopped / CHECKPOINT).read_bytes()
    with mishap:
        assert command("search", *TINY_SEARCH, f"out={stopped}") != 0
    error = capsys.readouterr().err
    assert message in error.splitlines()[-1] and "Traceback" not in error
    assert (stopped / CHECKPOINT).read_bytes() == before and not list(stopped.glob(".*.partial"))


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[-1000] ^= 1
    file.write_bytes(content)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        (CHECKPOINT, flip_a_bit, "checkpoint.safetensors is damaged"),
        (CHECKPOINT, lambda file: os.truncate(file, 5000), "checkpoint.safetensors is damaged"),
        (
            CHECKPOINT,
            lambda file: torch.save({"step": 1}, file),
            "checkpoint.safetensors is damaged",
        ),
        (CHECKPOINT, lambda file: save_file({}, file, {"format": "3"}), "upgrade BayesNAS"),
        ("config.yaml", lambda file: file.write_text("{"), "config.yaml is damaged"),
        (
            "config.yaml",
            lambda file: file.write_text("!!python/name:os.getcwd"),
            "config.yaml is damaged",
        ),
        ("result.json", lambda file: file.write_text('{"format": 1'), "result.json is damaged"),
        ("result.json", lambda file: file.write_text("[]"), "result.json is damaged"),
    ],
)
def test_a_damaged_file_is_named_and_kept(name, damage, message, stopped, capsys):
    damage(stopped / name)
    before = (stopped / name).read_bytes()
    assert message in refusal(capsys, "search", *TINY_SEARCH, f"out={stopped}")
    assert (stopped / name).read_bytes() == before


def test_two_runs_cannot_share_a_folder(stopped, capsys):
    with FileLock(stopped / ".lock"):
        assert "Another run is using" in refusal(capsys, "search", *TINY_SEARCH, f"out={stopped}")
