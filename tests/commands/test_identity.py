"""Which stored run a command continues, and with which settings and data."""

import json
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import yaml

from bayesnas.runs.config import CONF
from bayesnas.runs.folder import RunFolder
from tests.commands.cli import ROOT, command, refusal
from tests.data.files import table, uneven_photos

STORED = ROOT / "tests/stored/format-1"
OWN = "model=tests.compress.own:network"
# The commands that made the runs in STORED/unnamed. Never regenerate those.
TABLE, SEARCH, FINISHED = (
    "compress-arrays-029d0a0f",
    "search-folder-0e7ab765",
    "compress-folder-efbf6afa",
)
LINES = {
    TABLE: f"compress {OWN} model.arguments={{inputs:6,outputs:2}} dataset=arrays "
    "dataset.path=table.npz preset=quick epochs=2 calibration=0",
    SEARCH: "search dataset=folder dataset.path=photos batch_size=8 space.cells=3 space.channels=4 "
    "space.nodes=1 space.operations=[dil_conv_3x3,skip_connect] network.cells=3 "
    "network.channels=4 budget.params=0.9 cycles=2",
    FINISHED: f"compress {OWN} model.arguments={{inputs:48,outputs:3}} dataset=folder "
    "dataset.path=photos batch_size=8 epochs=1 calibration=0",
}
NEW = f"compress {OWN} dataset=digits dataset.limit=16"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table(Path("table.npz"))
    uneven_photos(Path("photos"))
    for file in Path(shutil.copytree(STORED / "unnamed", "runs")).glob("*/config.yaml"):
        file.write_text(file.read_text().replace("/tmp/pinned", str(tmp_path)))


@pytest.fixture
def change_defaults(tmp_path, monkeypatch):
    def change():
        conf = shutil.copytree(CONF, tmp_path / "conf")
        for name in "compress", "search":
            with (conf / f"{name}.yaml").open("a") as file:
                file.write("seed: 7\ncurvature_samples: 9\ndataset:\n  validation: 0.3\n")
        monkeypatch.setattr("bayesnas.runs.command.CONF", conf)

    return change


def claim(line):
    """Take the command as far as its folder. Return that folder's name and the settings."""
    found = []

    def stop(*arguments):
        with (folder := RunFolder(*arguments)).claimed():
            found.append(folder)
        raise SystemExit(0)

    name, *arguments = line.split()
    with mock.patch(f"bayesnas.{name}.command.RunFolder", stop):
        assert command(name, *arguments) == 0
    return found[0].path.name, found[0].config


@pytest.mark.parametrize("name", LINES)
def test_an_older_run_is_found_by_its_command_though_defaults_have_changed(name, change_defaults):
    change_defaults()
    found, config = claim(LINES[name])
    assert (found, config["seed"], config["dataset"]["revision"]) == (name, 0, 1)


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        (TABLE, "epochs=2", ""),
        (TABLE, "preset=quick", ""),
        (TABLE, "epochs=2", "epochs=2 budget.macs=0.6"),
    ],
)
def test_another_command_gets_another_run(name, old, new):
    found, config = claim(LINES[name].replace(old, new))
    assert found not in LINES and config["dataset"]["revision"] == 2


def test_an_older_stopped_run_goes_on_with_one_mean_for_all_columns(capsys):
    assert command(*LINES[TABLE].split()) == 0
    assert f"Resuming runs/{TABLE} at step 6" in capsys.readouterr().err
    about = {"about.json": ""}
    torch.export.load(f"runs/{TABLE}/model.pt2", extra_files=about)
    assert json.loads(about["about.json"])["built_in"]["mean"] == [pytest.approx(8300, abs=200)]


def test_an_older_finished_run_is_scored_on_the_split_that_it_had(capsys):
    assert command("predict", f"run=runs/{FINISHED}") == 0
    stored = json.loads(Path("runs", FINISHED, "result.json").read_text())
    assert json.loads(capsys.readouterr().out)["loss"] == pytest.approx(stored["test_loss"], 1e-4)


def test_a_setting_that_a_run_lacks_keeps_its_behaviour(capsys):
    shutil.copytree(STORED / "compress-stopped", "old")
    _, config = claim("compress out=old")
    assert (config["whiten"], config["finetune"], config["cycles"]) == (False, 0.5, 3)
    capsys.readouterr()
    assert "whiten is False there" in refusal(capsys, "compress", "out=old", "whiten=true")


@pytest.mark.parametrize("out", ["", "out=mine"])
def test_a_run_keeps_the_defaults_that_it_began_with(out, change_defaults):
    before = claim(f"{NEW} {out}")
    change_defaults()
    assert claim(f"{NEW} {out}") == before
    assert claim(f"{NEW} epochs=3")[1]["seed"] == 7


def test_what_is_typed_must_agree_with_the_run(capsys):
    claim(f"{NEW} epochs=3 out=mine")
    assert claim("compress out=mine")[1]["epochs"] == 3
    capsys.readouterr()
    for typed in "epochs=4", "preset=quick", "model.arguments={inputs:64}":
        assert "different run" in refusal(capsys, "compress", typed, "out=mine")


def test_a_run_that_fills_in_its_settings_is_found_again():
    shutil.copy(STORED / "architecture.json", ".")
    line = "train arch=architecture.json dataset=digits dataset.limit=16"
    name, config = claim(line)
    assert claim(line)[0] == name
    # The same run, as it was stored before there was a record of what was typed.
    del config["typed"], config["dataset"]["revision"], config["dataset"]["encoding"]
    del config["last_norm"], config["whiten"]
    stored = yaml.safe_load((STORED / "train-stopped/config.yaml").read_text())
    config["inputs_sha256"] = stored["inputs_sha256"]
    Path("runs", name, "config.yaml").write_text(yaml.safe_dump(config))
    Path("runs", name).rename("runs/train-digits-0123abcd")
    assert claim(line)[0] == "train-digits-0123abcd"


def test_changed_data_are_called_that(capsys):
    line = LINES[FINISHED].replace("epochs=1", "epochs=2")
    name, _ = claim(line)
    shutil.copy("photos/red/0.bmp", "photos/red/1.bmp")
    for stored in name, FINISHED:
        assert "the data have changed" in refusal(capsys, "compress", f"out=runs/{stored}")
    assert claim(line)[0] != name
    assert f"not the run in runs/{name}, as the data have changed" in capsys.readouterr().err


MODEL = """
import numpy, torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(64, 16), nn.Linear(16, 10)
        self.first.bias.data = torch.tensor(numpy.random.default_rng().random(16)).float()
        nn.init.normal_(self.last.weight, std=0.1)

    def forward(self, x):
        hidden = self.first(x.flatten(1)).relu()
        return self.last(nn.functional.dropout(hidden, 0.1, self.training))
"""


@pytest.mark.parametrize(
    ("old", "new", "same"),
    [
        ("hidden", "features", True),
        ("relu", "tanh", False),
        ("hidden, 0.1", "hidden, 0.2", False),
        ("std=0.1", "std=0.2", False),
    ],
)
def test_an_edited_model_does_not_get_the_old_run(old, new, same, monkeypatch, capsys):
    def define(source):
        module = type(sys)("mine")
        exec(source, vars(module))
        monkeypatch.setitem(sys.modules, "mine", module)

    line = NEW.replace(OWN, "model=mine:Net")
    define(MODEL)
    name, _ = claim(line)
    define(MODEL.replace(old, new))
    assert (claim(line)[0] == name) == same
    if not same:
        capsys.readouterr()
        assert "the model has changed" in refusal(capsys, "compress", f"out=runs/{name}")


def test_an_older_run_is_refused_to_a_model_of_other_sizes(monkeypatch, capsys):
    def wider(inputs, outputs):
        layers = torch.nn.Linear(inputs, 50), torch.nn.ReLU(), torch.nn.Linear(50, outputs)
        return torch.nn.Sequential(torch.nn.Flatten(), *layers)

    monkeypatch.setattr("tests.compress.own.network", wider)
    assert "the model has changed" in refusal(capsys, "compress", f"out=runs/{FINISHED}")


@pytest.mark.parametrize("out", ["", "out=mine"])
def test_a_run_from_when_the_lengths_had_fixed_defaults_keeps_them(out):
    name, config = claim(f"{NEW} {out}")
    assert (config["cycles"], config["curvature_samples"]) == (None, None)
    file = Path("" if out else "runs", name, "config.yaml")
    stored = yaml.safe_load(file.read_text()) | {"cycles": 10, "curvature_samples": 512}
    del stored["budget"]["drop"]
    file.write_text(yaml.safe_dump(stored))
    found, config = claim(f"{NEW} {out}")
    assert (found, config["cycles"], config["curvature_samples"]) == (name, 10, 512)
