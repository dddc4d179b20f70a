"""Running the commands, in this process unless a test needs a fresh one."""

import runpy
import subprocess
import sys
from pathlib import Path
from unittest import mock

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

ROOT = Path(__file__).resolve().parents[2]
TINY_SEARCH = [
    "dataset=digits",
    "dataset.limit=256",
    "space.cells=3",
    "space.channels=4",
    "space.nodes=2",
    "network.cells=3",
    "network.channels=8",
    "epochs=2",
    "cycles=3",
    "curvature_samples=64",
    "budget.params=0.5",
]
TINY_COMPRESS = [
    "model=tests.compress.own:network",
    "dataset=digits",
    "dataset.limit=256",
    "batch_size=64",
    "dense.epochs=1",
    "epochs=2",
    "cycles=3",
    "curvature_samples=64",
    "budget.macs=0.4",
    "calibration=0",
]


def command(name, *arguments):
    """Return the exit status."""
    with (
        mock.patch.object(sys, "argv", [name, *map(str, arguments)]),
        mock.patch.dict("os.environ"),
    ):
        try:
            runpy.run_module(f"bayesnas.{name}", run_name="__main__")
        except SystemExit as exit:
            return exit.code
    return 0


def refusal(capsys, name, *arguments):
    assert command(name, *arguments) == 2
    (line,) = capsys.readouterr().err.splitlines()
    return line


def python(*arguments, cwd=ROOT):
    line = [sys.executable, *map(str, arguments)]
    return subprocess.run(line, cwd=cwd, capture_output=True, text=True, timeout=300)


def events(run):
    return EventAccumulator(str(run / "tensorboard"), size_guidance={"images": 0}).Reload()
