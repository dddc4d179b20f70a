import json
import shlex
from unittest import mock

import numpy as np
import pytest

from bayesnas.bayes.updates import ZERO_ENTROPY
from bayesnas.data.load import load_dataset
from bayesnas.data.settings import Data
from bayesnas.models.architecture import Architecture
from tests.commands.cli import TINY_SEARCH, command, events, python
from tests.kernels.triton_tools import needs_triton, run_interpreted

WITHOUT_THE_PACKAGE = """
import sys
sys.modules["bayesnas"] = None
import numpy, torch
model, data = torch.export.load("model.pt2").module(), numpy.load("test.npz")
images = torch.from_numpy(data["images"])
assert torch.allclose(model(images[:1]), model(images)[:1], atol=1e-4)
print((model(images).argmax(1).numpy() == data["labels"]).mean())
"""


def result(run):
    return json.loads((run / "result.json").read_text())


def test_tensorboard_shows_the_search(searched):
    board = events(searched)
    tags = set(board.Tags()["scalars"])
    assert {"train/loss", "train/accuracy", "size/params", "size/macs"} <= tags
    for quantity in ("gate", "curvature", "variance", "entropy"):
        assert {f"{quantity}/normal/1-3/sep_conv_5x5", f"{quantity}/reduction/0-2/edge"} <= tags
        assert sum(tag.startswith(f"{quantity}/") for tag in tags) == 2 * 5 * (7 + 1)
    sizes = [event.value for event in board.Scalars("size/params")]
    assert sizes == sorted(sizes, reverse=True) and sizes[-1] == result(searched)["params"]
    assert len(board.Images("cell")) == len(sizes) == 3
    link = Architecture.load(searched).cells["normal"][0]
    variances = board.Scalars(f"variance/normal/{link.source}-{link.target}/{link.operation}")
    assert variances[-1].value == pytest.approx(link.variance)


def test_the_suggested_command_trains_and_exports_the_cell(searched, tmp_path, capsys):
    assert command("search", *TINY_SEARCH, f"out={searched}") == 0
    _, _, module, *arguments = shlex.split(capsys.readouterr().out.splitlines()[-1])
    assert module == "bayesnas.train"
    assert (
        command(
            "train",
            *arguments,
            "epochs=5",
            "batch_size=64",
            "cutout=0.25",
            "calibration=0",
            f"out={tmp_path}",
        )
        == 0
    )

    trained = result(tmp_path)
    assert (trained["params"], trained["macs"]) == (
        result(searched)["params"],
        result(searched)["macs"],
    )
    assert trained["test_accuracy"] > 0.9
    assert len(events(tmp_path).Scalars("validation/accuracy")) == 5
    test = load_dataset(Data("digits")).test
    np.savez(tmp_path / "test.npz", images=test.inputs.movedim(3, 1) / 255, labels=test.targets)
    alone = python("-c", WITHOUT_THE_PACKAGE, cwd=tmp_path)
    assert alone.returncode == 0, alone.stderr
    assert float(alone.stdout) == pytest.approx(trained["test_accuracy"], abs=1e-6)


def test_the_same_seed_gives_the_same_cell_in_a_fresh_process(searched, tmp_path):
    assert python("-m", "bayesnas.search", *TINY_SEARCH, f"out={tmp_path}").returncode == 0
    assert Architecture.load(tmp_path) == Architecture.load(searched)


def search_as_published(out):
    """Return the names of the Triton kernels that ran."""
    from triton.runtime.interpreter import InterpretedFunction

    launched, run = set(), InterpretedFunction.run

    def record(kernel, *args, **options):
        launched.add(kernel.fn.__name__)
        return run(kernel, *args, **options)

    sizes = "dataset.limit=8", "batch_size=2", "curvature_samples=2", "dataset.size=4", "epochs=2"
    space = (
        "cells=3",
        "channels=4",
        "nodes=1",
        "operations=[dil_conv_3x3,max_pool_3x3,skip_connect]",
    )
    # The nodes' kernels have their own tests, and would take minutes here.
    nodes = mock.patch("bayesnas.kernels.gated_sum.uses_triton", lambda tensor: False)
    with nodes, mock.patch.object(InterpretedFunction, "run", record):
        options = [*sizes, *(f"space.{option}" for option in space), f"out={out}"]
        assert command("search", "preset=paper", "dataset=digits", "lambda=0.3", *options) == 0
    return launched


@needs_triton
def test_a_search_as_published_runs_through_the_fused_rules_and_prunes_by_entropy(tmp_path):
    launched = run_interpreted(search_as_published, tmp_path)
    assert {"input_curvature_kernel", "gate_reduction_kernel"} <= launched

    board, found = events(tmp_path), Architecture.load(tmp_path)
    kept = {
        f"{kind}/{link.source}-{link.target}/{link.operation}"
        for kind, links in found.cells.items()
        for link in links
    }
    operations = {
        tag.removeprefix("variance/"): board.Scalars(tag)[-1].value
        for tag in board.Tags()["scalars"]
        if tag.startswith("variance/") and not tag.endswith("/edge")
    }
    uncertain = {name for name, variance in operations.items() if variance > ZERO_ENTROPY}
    assert uncertain and uncertain <= kept < set(operations)
    # One of no entropy stays only as the last operation on its edge.
    edges = [name.rpartition("/")[0] for name in kept]
    assert all(edges.count(name.rpartition("/")[0]) == 1 for name in kept - uncertain)
