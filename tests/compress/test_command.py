import json

import pytest
import torch
from safetensors.torch import load_file

from bayesnas.models.architecture import Architecture
from bayesnas.models.links import Layout, Link
from tests.commands.cli import command, events, python
from tests.compress.trained import trained_network

TINY = ["dataset=digits", "epochs=2", "cycles=3", "curvature_samples=128", "device=cpu"]


def result_of(run, *arguments):
    assert command("compress", *arguments, f"out={run}") == 0
    return json.loads((run / "result.json").read_text())


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    run = tmp_path_factory.mktemp("runs") / "lenet"
    options = "budget.macs=0.1", "sizes=[0.5]", "dense.epochs=8", "batch_size=64", "onnx=true"
    return run, result_of(run, "model=lenet300", *TINY, *options)


def test_the_result_has_both_networks(finished):
    _, result = finished
    dense = result["dense"]
    assert (dense["params"], dense["macs"]) == (50_610, 50_200)
    assert 0.97 * 5020 <= result["macs"] <= 5020
    assert result["test_accuracy"] > 0.9 and dense["test_accuracy"] > 0.9
    assert result["bytes"] < dense["bytes"] / 8 and result["latency_ms"] > 0
    assert result["macs"] < result["sizes"][0]["macs"] <= 25_100


def test_the_file_is_smaller_and_needs_only_pytorch(finished, tmp_path):
    run, result = finished
    script = (
        "import sys; sys.modules['bayesnas'] = None\n"
        "import torch; model = torch.export.load(sys.argv[1]).module()\n"
        "print(sum(p.numel() for p in model.parameters()), *model(torch.rand(5, 1, 8, 8)).shape)"
    )
    job = python("-c", script, run / "model.pt2", cwd=tmp_path)
    assert job.stdout.split() == [str(result["params"]), "5", "10"], job.stderr
    sizes = [
        (run / name).stat().st_size for name in ("model.pt2", "model-0.5.pt2", "dense.safetensors")
    ]
    assert sizes == sorted(sizes)


def test_onnx_takes_any_batch(finished):
    onnxruntime, (run, _) = pytest.importorskip("onnxruntime"), finished
    images = torch.rand(3, 1, 8, 8)
    (logits,) = onnxruntime.InferenceSession(run / "model.onnx").run(
        None, {"inputs": images.numpy()}
    )
    wanted = torch.export.load(run / "model.pt2").module()(images)
    torch.testing.assert_close(torch.from_numpy(logits), wanted, atol=1e-4, rtol=1e-4)


def test_tensorboard_follows_sizes_widths_and_variances(finished):
    run, result = finished
    board = events(run)
    macs = [event.value for event in board.Scalars("size/macs")]
    assert len(macs) == 3 and macs == sorted(macs, reverse=True) and macs[-1] == result["macs"]
    assert board.Scalars("width/fc1")[-1].value == result["widths"]["fc1"]
    for quantity in "gate", "curvature", "variance", "entropy":
        assert {f"{quantity}/{layer}" for layer in ("fc1 inputs", "fc1", "fc2")} <= {
            *board.Tags()["scalars"]
        }
    assert all(0 < event.value < 1 for event in board.Scalars("variance/fc2"))
    assert board.Tags()["images"] == ["widths"]
    assert "before and after" in (run / "report.html").read_text()


def test_the_paper_preset_starts_from_given_weights_and_reports_zeros(finished, tmp_path):
    run, earlier = finished
    weights = f"model.weights={run / 'dense.safetensors'}"
    result = result_of(tmp_path, "model=lenet300", "preset=paper", weights, *TINY, "lambda=0.3")
    assert result["dense"]["test_loss"] == pytest.approx(earlier["dense"]["test_loss"])
    assert result["params"] < earlier["dense"]["params"] and "zeros" in result
    assert not (tmp_path / "dense.safetensors").exists()


def test_an_own_model_by_import_path_leaves_its_weights_file_alone(tmp_path):
    file = tmp_path / "weights.pt"
    torch.save(
        {"state_dict": torch.nn.DataParallel(trained_network()).state_dict(), "epoch": 3}, file
    )
    before = file.read_bytes()
    options = "model=tests.compress.own:network", f"model.weights={file}", "budget.params=1500"
    assert 1455 <= result_of(tmp_path / "run", *options, *TINY)["params"] <= 1500
    assert file.read_bytes() == before


def test_a_network_that_train_made(tmp_path):
    links = (Link("dil_conv_3x3", 0, 2), Link("max_pool_3x3", 1, 2))
    arch, run = tmp_path / "cells.json", tmp_path / "trained"
    arch.write_text(
        Architecture({"normal": links, "reduction": links}, Layout((1, 8, 8), 10, 3, 8)).to_json()
    )
    small = "dataset.limit=512", "batch_size=16", "epochs=1", "calibration=0"
    assert command("train", f"arch={arch}", "dataset=digits", *small, f"out={run}") == 0
    result = result_of(tmp_path / "small", "model=run", f"model.name={run}", *small, "cycles=1")
    earlier = json.loads((run / "result.json").read_text())
    assert result["dense"]["test_loss"] == pytest.approx(earlier["test_loss"], rel=1e-4)
    assert 0.97 * 0.5 <= result["macs"] / earlier["macs"] <= 0.5


def test_a_timm_transformer_loses_heads_and_mlp_width(tmp_path):
    model = "model=timm", "model.name=vit_tiny_patch16_224", "model.pretrained=false"
    small = "model.arguments={depth: 1}", "dataset.size=32", "dataset.limit=64", "cycles=1"
    result = result_of(tmp_path, *model, *TINY, *small, "budget.params=0.6")
    assert 0.97 * 0.6 <= result["params"] / result["dense"]["params"] <= 0.6
    assert result["widths"]["blocks.0.mlp.fc1"] < 768
    assert "patch_embed.proj" in result["left_whole"]
    assert "blocks.0.attn.qkv.weight" in load_file(tmp_path / "dense.safetensors")
