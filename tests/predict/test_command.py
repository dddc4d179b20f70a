import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from bayesnas.data.load import load_dataset
from bayesnas.data.loader import Loader
from bayesnas.data.scores import probabilities, score
from bayesnas.data.settings import Data
from bayesnas.models.architecture import Architecture
from bayesnas.runs.export import export_model
from tests.commands.cli import command, refusal
from tests.data.files import COLOURS, arrays, ecg_records, noisy, photos, save
from tests.predict.conftest import SEARCH


def printed(capsys, *arguments):
    capsys.readouterr()
    assert command("predict", *arguments) == 0
    return capsys.readouterr().out


def test_large_photos_are_trained_at_their_own_size_with_the_shrinking_stem(home):
    for run in ("search", "train"):
        layout = Architecture.load(home / run).network
        assert (layout.input_shape, layout.stem) == ((3, 70, 90), "imagenet")


def test_a_run_scores_on_its_own_test_split_as_it_did_when_it_ended(home, capsys):
    scores = json.loads(printed(capsys, f"run={home / 'train'}"))
    result = json.loads((home / "train/result.json").read_text())
    assert scores == pytest.approx({name: result[f"test_{name}"] for name in scores}, abs=1e-4)
    assert scores["balanced_accuracy"] == 1


def test_other_data_are_matched_by_class_name(home, tmp_path, capsys):
    photos(tmp_path, 3, colours={"Red": COLOURS["red"]})
    save(noisy(COLOURS["blue"], (50, 200), 0), tmp_path / "Red/mislabelled.png")
    arguments = f"run={home / 'train'}", "dataset=folder", f"dataset.path={tmp_path}"
    assert json.loads(printed(capsys, *arguments))["accuracy"] == 0.75


def test_files_get_class_names_that_a_spreadsheet_takes_for_text(home, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(noisy(COLOURS["blue"], (300, 200), 1).convert("CMYK"), Path("@new/sky.jpg"))
    np.savez("more.npz", np.array(noisy(COLOURS["red"], (40, 40), 2))[None])
    assert command("predict", f"run={home / 'train'}", "files=[@new,more.npz]", "out=a.csv") == 0
    rows = csv.reader(Path("a.csv").read_text("utf-8-sig").splitlines())
    wanted = [["file", "class"], ["'@new/sky.jpg", "'=bleu(é)"], ["more.npz[0]", "red"]]
    assert [row[:2] for row in rows] == wanted


def test_ecg_records_are_scored_and_classified_whole(tmp_path, capsys):
    records = ecg_records(tmp_path / "training2017")
    dataset = load_dataset(Data("ecg"), tmp_path)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(3000, 4))
    (tmp_path / "model.pt2").write_bytes(export_model(model, dataset))
    (tmp_path / "config.yaml").write_text(
        f"dataset: {{name: ecg, revision: 2}}\ndata_root: {tmp_path}"
    )
    test = Loader(dataset, dataset.test, 8)
    assert json.loads(printed(capsys, f"run={tmp_path}")) == pytest.approx(score(model, test))
    _, *rows = csv.reader(printed(capsys, f"run={tmp_path}", f"files={records}").splitlines())
    chances = [float(rows[record][2]) for record in dataset.test.records.unique()]
    assert chances == pytest.approx(probabilities(model, test)[0].amax(1).tolist(), abs=1e-4)


def test_changed_data_neither_resume_nor_pass_for_the_test_split(home, monkeypatch, capsys):
    monkeypatch.chdir(home)
    added = Path(shutil.copy("mes données/red/0.png", "mes données/red/again.png"))
    try:
        again = *SEARCH, "batch_size=12", "out=search"
        assert "data have changed" in refusal(capsys, "search", *again)
        assert "data have changed" in refusal(capsys, "predict", "run=train")
    finally:
        added.unlink()


def test_a_found_cell_refuses_signals(home, tmp_path, capsys):
    signals = "dataset=arrays", f"dataset.path={arrays(tmp_path / 'a.npz', (20, 50))}"
    assert "1-D signals" in refusal(capsys, "train", f"arch={home / 'search'}", *signals)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("run=null", "run is missing"),
        ("run=HOME/search", "Give a finished train or compress run"),
        ("run=a.png", "is no model.pt2"),
        ("files=b.png out=new.csv", "b.png (No such file"),
        ("files=empty", "holds no images"),
        ("files=floats.npz", "on another scale"),
        ("files=bands.npz", "takes samples of shape [3, 70, 90]"),
        ("files=labelled.npz", "name the array to classify x"),
        ("files=a.png out=a.png", "must be a new file"),
        ("files=a.png dataset=digits", "drop one"),
        ("dataset=arrays dataset.path=labelled.npz", "class '0', which the training data lack"),
        ("dataset=arrays dataset.path=labelled.npz split=validation", "no validation split"),
    ],
)
def test_a_mistake_gets_one_line(arguments, cause, home, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("empty").mkdir()
    save(Image.new("RGB", (8, 8)), Path("a.png"))
    arrays("labelled.npz")
    np.savez("floats.npz", x=np.zeros((1, 3, 70, 90)))
    np.savez("bands.npz", x=np.zeros((1, 4, 70, 90), np.uint8))
    before = set(tmp_path.iterdir())
    given = [part.replace("HOME", str(home)) for part in f"run=HOME/train {arguments}".split()]
    assert cause in refusal(capsys, "predict", *given)
    assert set(tmp_path.iterdir()) == before
