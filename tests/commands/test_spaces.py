import json
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import timm
import torch
from PIL import Image

from bayesnas.data.load import load_dataset
from bayesnas.data.photos import PhotoLoader
from bayesnas.data.settings import Data
from bayesnas.errors import UserError
from bayesnas.models.links import Layout
from bayesnas.models.spaces import SPACES
from bayesnas.train import register
from bayesnas.train.settings import TrainCommand
from tests.commands.cli import ROOT, command, events, python

SMALL = "dataset=digits", "dataset.limit=128", "epochs=1"
LONGER = "epochs=8", "batch_size=16", "drop_path=0", "calibration=0"  # to beat chance


def result(run):
    return json.loads((run / "result.json").read_text())


@pytest.mark.parametrize(("name", "share"), [("tree", 0.15), ("nasbench201", 0.6)])
def test_search_train_and_compress_chain_by_folder(name, share, tmp_path):
    found, trained, cut = (tmp_path / stage for stage in ("found", "trained", "cut"))
    sizes = "space.cells=3", "space.channels=4", "network.cells=3", "network.channels=4"
    options = f"space={name}", f"budget.params={share}", "cycles=2", "curvature_samples=64"
    assert command("search", *SMALL, *sizes, *options, f"out={found}") == 0
    assert len(events(found).Images("cell")) == 2
    assert command("train", f"arch={found}", *SMALL, *LONGER, f"out={trained}") == 0
    assert result(trained)["params"] == result(found)["params"]
    if name == "nasbench201":
        (table := tmp_path / "table.csv").write_text(f"arch,score\n{result(found)['cell']},12.5\n")
        assert "12.50" in python(ROOT / "tools/score-cells", table, found).stdout
        return
    assert any(result(found)["cell"].values())
    options = f"model.name={trained}", "budget.macs=0.8", "cycles=1", "curvature_samples=16"
    assert command("compress", "model=run", *options, *SMALL, "calibration=0", f"out={cut}") == 0
    assert result(cut)["dense"]["test_accuracy"] == result(trained)["test_accuracy"]
    assert result(cut)["macs"] <= 0.8 * result(trained)["macs"]


@pytest.fixture
def photos(tmp_path):
    noise = np.random.default_rng(0)
    for split, name, index in np.ndindex(2, 2, 4):
        folder = tmp_path / "photos" / ("train", "val")[split] / f"n{name}"
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(noise.integers(256, size=(80, 90, 3), dtype=np.uint8)).save(
            folder / f"{index}.jpg"
        )
    return tmp_path / "photos"


def test_a_cell_moves_to_imagenet_and_into_timm(searched, photos, tmp_path):
    run, data = tmp_path / "run", ("dataset=imagenet", f"dataset.path={photos}")
    with mock.patch(
        "bayesnas.train.command.CellTraining", side_effect=UserError("seen")
    ) as trainer:
        assert command("train", f"arch={searched}", *data) == 2
    assert trainer.call_args.args[0].network == Layout((3, 80, 90), 2, 14, 48, "imagenet")
    options = "epochs=2", "batch_size=4", "network.cells=3", "network.channels=4", f"out={run}"
    assert command("train", f"arch={searched}", *data, *options, "calibration=0") == 0
    assert events(run).Scalars("train/lr")[0].value == pytest.approx(0.1 * 0.97)

    register("found_cell", run)
    model, images = (
        timm.create_model("found_cell", pretrained=True).eval(),
        torch.rand(2, 3, 80, 90),
    )
    config = timm.data.resolve_model_data_config(model)
    mean, std = (torch.tensor(config[key]).view(3, 1, 1) for key in ("mean", "std"))
    exported = torch.export.load(run / "model.pt2").module()
    torch.testing.assert_close(model((images - mean) / std), exported(images), rtol=1e-3, atol=1e-3)
    features = timm.create_model("found_cell", num_classes=0, in_chans=1)(images[:, :1])
    assert features.shape == (2, model.num_features)
    with pytest.raises(UserError, match="taken by timm"):
        register("resnet18", run)


def test_photos_resume_alike_and_a_damaged_one_is_named(photos):
    loader = PhotoLoader(load_dataset(Data("imagenet", path=str(photos), memory=0)), 3)
    passes = []
    for seed, start in (0, 0), (0, 1), (1, 0):
        torch.manual_seed(seed)
        passes.append(list(loader.starting_at(start))[-1][0])
    assert passes[0].equal(passes[1]) and not passes[0].equal(passes[2])
    Path(photos, "train/n1/2.jpg").write_bytes(b"no image")
    with pytest.raises(UserError, match=r"^\S*n1/2.jpg is damaged"):
        list(loader)


def test_a_given_setting_outranks_the_recipe():
    settings = TrainCommand(lr=0.5).following(SPACES["darts"].recipe, "imagenet")
    assert (settings.lr, settings.epochs, settings.weight_decay) == (0.5, 250, 3e-5)
    assert TrainCommand().following(SPACES["tree"].recipe, "cifar10").batch_size == 64
