from unittest import mock
from urllib.error import URLError

import pytest

from tests.commands.cli import ROOT, TINY_SEARCH, command, python, refusal


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("search", "epoch=3", "did you mean epochs?"),
        ("search", "+zzz=3", "zzz is not a setting"),
        ("search", "epochs", "KEY=VALUE"),
        ("search", "epochs=0", "epochs=0 is out of range"),
        ("search", "epochs=many", "epochs: Value 'many'"),
        ("search", "lr=nan", "lr=nan is out of range"),
        ("search", "lambda=-1", "lambda=-1.0 is out of range"),
        ("search", "lambda=0.01 budget.params=3e6", "drop one"),
        ("search", "budget.params=0", "budget.params=0.0 is out of range"),
        ("search", "space.cells=2", "at least 3"),
        ("search", "curvature=full", "one of diagonal, factored, exact"),
        ("search", "dataset=svhn", "dataset=svhn is unknown"),
        ("search", "preset=fast", "one of default, paper, quick"),
        ("search", "dataset=cifar10 dataset.download=false data_root=.", "set data_root"),
        ("search", "dataset=digits space.operations=[conv]", "some of sep_conv_3x3"),
        ("search", "dataset=digits space.cells=3 budget.params=1000", "the smallest network has"),
        ("search", "dataset=digits device=cuda devices=99", "99 CUDA device(s)"),
        ("train", "", "arch is missing"),
        ("train", "arch=nowhere.json", "Cannot read nowhere.json"),
        ("train", "arch=1.10", "Cannot read 1.10"),
        (
            "train",
            f"loss=mse arch={ROOT}/search/cifar10-darts dataset=digits",
            "for the Python API",
        ),
        ("search", "loss=bce", "for the Python API"),
        ("train", "drop_path=1", "below 1"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_nothing(
    name, arguments, message, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    assert message in refusal(capsys, name, *arguments.split())
    assert not list(tmp_path.iterdir())


def test_a_failed_download_says_where_to_put_the_data(tmp_path, capsys):
    with mock.patch("torchvision.datasets.CIFAR10.download", side_effect=URLError("offline")):
        line = refusal(capsys, "search", "dataset=cifar10", f"data_root={tmp_path}")
    assert "could not be downloaded" in line and str(tmp_path) in line


def test_a_finished_run_is_never_overwritten(searched, capsys):
    def contents():
        return {file: file.read_bytes() for file in searched.rglob("[!.]*") if file.is_file()}

    before = contents()
    assert "seed is 0 there, 5 here" in refusal(
        capsys, "search", *TINY_SEARCH, "seed=5", f"out={searched}"
    )
    assert "different run" in refusal(capsys, "train", f"arch={searched}", f"out={searched}")
    assert command("search", *TINY_SEARCH, f"out={searched}") == 0
    assert contents() == before


def test_a_folder_of_other_files_is_left_alone(tmp_path, capsys):
    (tmp_path / "notes.txt").write_text("mine")
    assert "holds other files" in refusal(capsys, "search", *TINY_SEARCH, f"out={tmp_path}")
    assert [file.name for file in tmp_path.iterdir()] == ["notes.txt"]


def test_a_diverging_run_stops_with_advice(tmp_path, capsys):
    assert "lower lr" in refusal(capsys, "search", *TINY_SEARCH, "lr=1e30", f"out={tmp_path}")


def test_help_and_mistakes_need_no_pytorch():
    script = "import sys, runpy; sys.modules['torch'] = None\n"
    script += "runpy.run_module('bayesnas.search', run_name='__main__')"
    assert "budget.params=null" in python("-c", script, "--help").stdout
    assert python("-c", script, "epochs=0").stderr.startswith("error: epochs=0")
