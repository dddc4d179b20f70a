"""The dense model that a compression starts from, and the inputs that it gets."""

import json

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file
from sklearn.linear_model import LogisticRegression
from torch import nn
from torch.testing import assert_close

from bayesnas.compress.command_settings import CompressCommand, Model
from bayesnas.compress.logistic import HeadRows, _fitted
from bayesnas.compress.settings import Dense
from bayesnas.compress.sources import Sources
from bayesnas.data.framing import Framing
from bayesnas.data.load import load_dataset
from bayesnas.data.loader import Loader
from bayesnas.data.scores import score
from bayesnas.data.settings import Data
from bayesnas.models.factory import blueprint
from bayesnas.models.known_classes import imagenet_names, known_rows
from bayesnas.runs.export import export_model
from tests.commands.cli import TINY_COMPRESS, command, refusal
from tests.compress.own import network
from tests.compress.trained import trained_network
from tests.data.files import COLOURS, photos, table

OWN, TINY_RESNET = "tests.compress.own:network", "test_resnet.r160_in1k"
BLUE, RED, GREEN = *COLOURS.values(), (40, 200, 40)
TENCH, GOLDFISH, MOUSE = 0, 1, 673  # rows of an ImageNet head


def start(model, data, **settings):
    sources = Sources(CompressCommand(model=model, dataset=data, **settings))
    return sources.starting_point(torch.device("cpu"))


def accuracy(found):
    return score(found.model, Loader(found.dataset, found.dataset.test, 64))["accuracy"]


def saved(model, folder):
    save_file(model.state_dict(), folder / "weights.safetensors")
    return str(folder / "weights.safetensors")


@pytest.mark.parametrize(
    ("mean", "std", "name"),
    [
        (None, None, "standardised by the data's mean and deviation"),
        ([0], [1], "from 0 to 1"),
        ([0.5], [0.5], "from -1 to 1"),
    ],
)
def test_given_weights_get_the_scaling_that_they_were_trained_with(mean, std, name, tmp_path):
    weights = saved(trained_network(mean=mean, std=std), tmp_path)
    found = start(Model("own", OWN, weights), Data("digits"))
    assert found.facts == {"inputs": name} and accuracy(found) > 0.9
    assert found.as_given and found.dense_epochs == 0


@pytest.mark.parametrize("raw", [False, True])
def test_given_weights_get_a_table_as_they_were_trained_on_it(raw, tmp_path):
    plain = np.random.default_rng(0).normal(size=(400, 6))
    np.savez(tmp_path / "a.npz", x_train=plain + 3 * np.eye(6)[0], y_train=plain[:, 0] > 0)
    data, sizes = Data("arrays", str(tmp_path / "a.npz")), {"inputs": 6, "outputs": 2}
    weights = saved(trained_network(data, *([[0], [1]] if raw else []), **sizes), tmp_path)
    found = start(Model("own", OWN, weights, arguments=sizes), data)
    assert found.facts["inputs"] == ("as they are" if raw else "each column standardised")
    assert accuracy(found) > 0.9


def test_the_summary_names_the_scaling(tmp_path, capsys):
    weights = saved(trained_network(mean=[0], std=[1]), tmp_path)
    brief = "epochs=1", "cycles=1", f"out={tmp_path / 'run'}"
    assert command("compress", *TINY_COMPRESS, f"model.weights={weights}", *brief) == 0
    assert "from 0 to 1" in capsys.readouterr().out


def test_weights_that_are_no_better_than_chance_stop_the_run(tmp_path, capsys):
    model = trained_network()
    model[3].weight.data = model[3].weight.data.roll(1, 0)  # as if for classes in another order
    arguments = f"model.weights={saved(model, tmp_path)}", f"out={tmp_path / 'run'}"
    line = refusal(capsys, "compress", *TINY_COMPRESS, *arguments)
    assert "no better than chance" in line and "in this order (0, 1, 2" in line
    assert not (tmp_path / "run").exists()


def test_rows_are_a_signal_to_a_convolution_and_a_table_to_others(tmp_path):
    data = Data("arrays", str(table(tmp_path / "a.npz")))
    assert start(Model("lenet300"), data).dataset.std.shape == (1, 6)
    assert start(Model("resnet33"), data).dataset.std.shape == (1,)


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    """A timm model whose weights are in a file. It takes blue for a tench, red for a goldfish."""
    torch.manual_seed(0)
    model = timm.create_model(TINY_RESNET).eval()
    mean, std = (torch.tensor(model.pretrained_cfg[key]) for key in ("mean", "std"))
    colours = (torch.tensor([BLUE, RED]) / 255 - mean) / std
    with torch.no_grad():
        features = model.forward_features(colours[..., None, None].expand(2, 3, 16, 16)).mean(
            (2, 3)
        )
        apart = (features[0] - features[1]) / (features[0] - features[1]).square().sum() * 20
        model.fc.weight[[TENCH, GOLDFISH]] = torch.stack([apart, -apart])
        model.fc.bias[[TENCH, GOLDFISH]] = torch.tensor([-1, 1]) * (features.mean(0) @ apart)
        model.fc.bias[MOUSE] = -5
    overlay = {"file": saved(model, tmp_path_factory.mktemp("timm"))}
    return model, Model("timm", TINY_RESNET, arguments={"pretrained_cfg_overlay": overlay})


def transferred(pretrained, folder, colours, revision=2, **settings):
    data = Data("folder", str(photos(folder, 12, (20, 20), colours)), size=16, revision=revision)
    return start(pretrained[1], data, **settings)


def test_a_new_head_is_fitted_on_frozen_features(pretrained, tmp_path):
    found = transferred(pretrained, tmp_path, {"x": BLUE, "y": RED, "z": GREEN})
    assert accuracy(found) == 1 and found.dense_epochs == 0 and not found.as_given
    ours, theirs = found.model.state_dict(), pretrained[0].state_dict()
    assert {key for key in ours if not ours[key].equal(theirs[key])} == {"fc.weight", "fc.bias"}


def test_a_dense_stage_follows_only_if_it_is_asked_for(pretrained, tmp_path):
    assert transferred(pretrained, tmp_path, COLOURS, dense=Dense(epochs=3)).dense_epochs == 3


@pytest.mark.parametrize(
    ("colours", "rows"),
    [
        ({"Goldfish": RED, "n01440764": BLUE}, {0: GOLDFISH, 1: TENCH}),
        ({"Tinca_tinca": BLUE, "leaf": GREEN, "mouse": RED}, {0: TENCH}),
    ],
)
def test_known_classes_keep_their_rows_unless_the_name_misleads(
    colours, rows, pretrained, tmp_path
):
    found = transferred(pretrained, tmp_path, colours)
    ours, theirs = found.model.fc, pretrained[0].fc
    assert ours.weight[[*rows]].equal(theirs.weight[[*rows.values()]])
    assert ours.bias[[*rows]].equal(theirs.bias[[*rows.values()]])
    assert found.facts["head"].startswith(f"{len(rows)} classes kept") and accuracy(found) == 1


def test_a_name_of_two_rows_or_a_row_of_two_names_is_not_known():
    classes = ["crane", "n02102040-springer", "tench", "Tinca tinca", "golf-ball", "other"]
    assert known_rows(imagenet_names(1000), classes) == [None, 217, None, None, 574, None]


def test_a_run_of_revision_1_keeps_its_dense_stage_and_its_preprocessing(pretrained, tmp_path):
    found = transferred(pretrained, tmp_path, COLOURS, revision=1, epochs=7)
    assert found.dense_epochs is None  # as many as `epochs`
    assert (found.dataset.framing.crop_pct, found.dataset.framing.interpolation) == (1, "bilinear")


def test_the_head_reaches_the_optimum_that_scikit_learn_finds():
    torch.manual_seed(0)
    targets = torch.arange(90) % 3
    features = torch.randn(90, 5, dtype=torch.float64) + torch.eye(3, 5)[targets]
    features = (features - features.mean(0)) / (features - features.mean(0)).square().mean().sqrt()
    blank = HeadRows(features.new_zeros(3, 5), features.new_zeros(3), torch.ones(3, dtype=bool))
    wanted = LogisticRegression(C=0.1, tol=1e-8).fit(features, targets).coef_
    assert_close(_fitted(features, targets, blank, 10).weight.numpy(), wanted, atol=1e-3, rtol=0)


@pytest.mark.parametrize("kind", ["folder", "arrays"])
@pytest.mark.parametrize("memory", [1, 0], ids=["held", "streamed"])
def test_inputs_are_prepared_as_timm_prepares_them(kind, memory, tmp_path):
    coarse = np.random.default_rng(0).integers(0, 256, (12, 16, 3), np.uint8)
    image = Image.fromarray(coarse).resize((180, 120), Image.Resampling.BICUBIC)
    for name in "ab":
        (tmp_path / "train" / name).mkdir(parents=True)
        image.save(tmp_path / "train" / name / "0.bmp")
    np.savez(tmp_path / "a.npz", x_train=np.stack([image, image]), y_train=[0, 1])
    data = Data(kind, str(tmp_path / ("a.npz" if kind == "arrays" else "")), memory=memory)
    # At these sizes, timm's rounding to whole pixels shifts nothing.
    plan = blueprint("timm", "resnet18.a1_in1k", {}, pretrained=True, side=38)
    framing = Framing(**plan.framing)
    dataset = load_dataset(data, shape=plan.shape, mean=plan.mean, std=plan.std, framing=framing)
    ((inputs, _),) = Loader(dataset, dataset.train, 2)
    config = timm.data.resolve_data_config(vars(timm.get_pretrained_cfg("resnet18.a1_in1k")))
    wanted = timm.data.create_transform(**config | {"input_size": plan.shape})(image)
    assert (inputs[0] - wanted).abs().mean() < 0.005


def test_torchvision_weights_bring_their_own_framing():
    plan = blueprint("torchvision", "efficientnet_b0", {}, pretrained=True, side=None)
    assert plan.framing == {"crop_pct": 0.875, "interpolation": "bicubic"}


def test_predict_frames_images_as_the_run_did(pretrained, tmp_path, capsys):
    dataset = transferred(pretrained, tmp_path / "photos", COLOURS).dataset
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), network(2, 3 * 16 * 16))
    (tmp_path / "model.pt2").write_bytes(export_model(model, dataset))
    data = {"name": "folder", "path": str(tmp_path / "photos"), "revision": 2}
    (tmp_path / "config.yaml").write_text(json.dumps({"dataset": data}))
    assert command("predict", f"run={tmp_path}") == 0
    wanted = score(model, Loader(dataset, dataset.test, 8))
    assert json.loads(capsys.readouterr().out) == pytest.approx(wanted, 1e-5)
    about = {"about.json": ""}
    torch.export.load(tmp_path / "model.pt2", extra_files=about)
    assert "central 0.95 " in json.loads(about["about.json"])["preparation"]
