import copy
import io
import json
import subprocess
import sys
import zipfile
from pathlib import Path

import onnx
import pytest
import timm
import torch
from torch import nn
from torch.testing import assert_close

import bayesnas
from bayesnas.deploy import OnnxModule, export, export_bytes, formats
from bayesnas.errors import UserError
from bayesnas.surgery.attention import NarrowAttention
from bayesnas.surgery.prunable import Prunable
from bayesnas.surgery.stand_ins import Constant
from tests.deploy.networks import Computes, cnn, images, unet

hf = pytest.importorskip("transformers")

TOKENS = {"vocab_size": 32, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 2}
SIZES = {"hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 1, **TOKENS}
PLAIN_TORCH = """
import sys, torch
sys.modules["bayesnas"] = sys.modules["transformers"] = None
batch, expected = torch.load("case.pt")
torch.testing.assert_close(torch.export.load("model.pt2").module()(**batch)["logits"], expected)
"""


def text(length, samples=8):
    mask = torch.arange(length) < torch.randint(3, length + 1, (samples, 1))
    return {"input_ids": torch.randint(3, 32, (samples, length)), "attention_mask": mask.long()}


def llama():
    config = hf.LlamaConfig(num_attention_heads=4, num_key_value_heads=2, **SIZES)
    return hf.LlamaForCausalLM(config).eval()


def gpt2():
    return hf.GPT2LMHeadModel(hf.GPT2Config(n_embd=32, n_layer=1, n_head=4, **TOKENS)).eval()


def loaded(content, format):
    if format == "onnx":
        return OnnxModule(content)
    return torch.export.load(io.BytesIO(content)).module()


@pytest.mark.parametrize("name", ["small.onnx", "small.pt2"])
def test_a_file_takes_any_batch_and_size_and_the_caller_sees_no_change(name, tmp_path):
    model, batches = cnn().to(memory_format=torch.channels_last), images()
    state, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    result = bayesnas.export(model, batches, tmp_path / name, classes="abcd")
    assert_close(model.state_dict(), state, check_stride=True, atol=0, rtol=0)
    assert model.training and not model._forward_hooks and torch.get_rng_state().equal(random)

    content = (tmp_path / name).read_bytes()
    assert list(tmp_path.iterdir()) == [tmp_path / name] and result.bytes == len(content)
    assert result.inputs == {"inputs": ("batch", 3, "height", "width")}
    assert result.outputs == ["logits"] and not result.notes
    right = [model.eval()(x).argmax(1) == y for x, y in batches]
    assert result.score == result.model_score == torch.cat(right).float().mean()
    other = torch.randn(5, 3, 21, 9)
    assert_close(loaded(content, result.format)(other), model(other))
    assert b'"classes": ["a", "b", "c", "d"]' in content
    assert str(Path(torch.__file__).parent).encode() not in content
    assert batches[0][0][0].numpy().tobytes() not in content


def test_a_text_classifier_has_its_names_and_takes_any_length():
    config = hf.BertConfig(num_attention_heads=4, id2label={0: "bad", 1: "good"}, **SIZES)
    model = hf.BertForSequenceClassification(config).eval()
    batches = [text(n) | {"labels": torch.randint(2, (8,))} for n in (9, 12)]
    content, result = export_bytes(model, batches, "onnx")
    assert result.inputs == dict.fromkeys(text(4), ("batch", "sequence"))
    assert (result.measure, result.samples) == ("accuracy", 16)
    file, other = OnnxModule(content), text(30, 1)
    assert file.about["classes"] == ["bad", "good"]
    assert file.session.get_inputs()[1].shape == ["batch", "sequence"]
    assert_close(file(**other, labels=None), {"logits": model(**other).logits})
    assert "Sum" in {node.op_type for node in onnx.load_from_string(content).graph.node}


def test_a_language_model_loads_with_plain_torch(tmp_path):
    model, other = llama(), text(17, 3)
    result = export(model, [(x := text(9)) | {"labels": x["input_ids"]}], tmp_path / "model.pt2")
    assert result.outputs == ["logits"] and model.config.use_cache
    assert result.score == pytest.approx(result.model_score)
    torch.save((other, model(**other).logits), tmp_path / "case.pt")
    subprocess.run([sys.executable, "-c", PLAIN_TORCH], cwd=tmp_path, check=True)


@pytest.mark.parametrize("build", [gpt2, llama])
def test_a_language_model_is_int8_throughout(build):
    model, other = build(), text(17, 3)
    content, result = export_bytes(model, [text(9)], "onnx", quantize="int8")
    assert result.score is None and result.float_layers == []
    weights = onnx.load_from_string(content).graph.initializer
    assert not [x.name for x in weights if len(x.dims) == 2 and x.data_type == x.FLOAT]
    got, wanted = OnnxModule(content)(**other)["logits"], model(**other).logits
    attended = other["attention_mask"].bool()
    assert_close(got[attended], wanted[attended], atol=0.03, rtol=0)


def test_a_vision_transformer_keeps_its_image_size():
    model = timm.create_model(
        "test_vit", img_size=32, dynamic_img_size=False, depth=1, num_classes=4
    )
    batches = [*images(32), (torch.randn(8, 3, 48, 48), torch.zeros(8).long())]
    _, result = export_bytes(model, batches, "onnx")
    assert result.inputs == {"inputs": ("batch", 3, 32, 32)} and result.samples == 16
    assert "left out: 1" in str(result)


@pytest.mark.parametrize("format", formats.FORMATS)
def test_a_unet_takes_other_sizes_and_says_which_it_does_not(format):
    model, masks = unet(), [(torch.randn(4, 3, 8, 8), torch.randint(4, (4, 8, 8)))]
    content, result = export_bytes(model, masks, format)
    other = torch.randn(1, 3, 20, 14)
    assert_close(loaded(content, format)(other), model(other))
    assert result.notes == ["The file takes other sizes, but not all: [2, 3, 9, 9] fails."]


def test_a_size_at_which_the_file_would_be_wrong_is_not_offered():
    model = Computes(lambda net, x: net.cnn(x + 1 if x.shape[-1] % 2 else x), cnn=cnn())
    _, result = export_bytes(model, images(), "onnx")
    assert result.inputs == {"inputs": ("batch", 3, 12, 12)}
    assert "size is fixed" in result.notes[0]


def test_a_batch_size_that_the_model_insists_on_is_fixed():
    model = Computes(lambda net, x: net.cnn(x).view(8, 4), cnn=cnn())
    _, result = export_bytes(model, images(), "pt2")
    assert result.inputs == {"inputs": (8, 3, 12, 12)} and result.samples == 16


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(3, 8, batch_first=True), nn.Linear(10, 1)

    def forward(self, signal, facts, scale=1.0):
        states, _ = self.lstm(signal)
        out = self.head(torch.cat([states[:, -1], facts], 1)) * scale
        return {"out": out, "more": (states, None), "note": "text"}


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_several_inputs_and_outputs_have_their_names(quantize):
    model, inputs = Reader(), (torch.randn(8, 6, 3), torch.randn(8, 2), 2.0)
    batches = [(inputs, torch.randn(8, 1))]
    content, result = export_bytes(model, batches, "onnx", loss="mse", quantize=quantize)
    assert list(result.inputs) == ["signal", "facts"] and result.outputs == ["out", "more_0"]
    assert result.score == pytest.approx(result.model_score, rel=0.02)
    got, wanted = OnnxModule(content)(*inputs), model(*inputs)
    assert_close(got["more"], wanted["more"][:1], atol=0.02, rtol=0)


@pytest.mark.parametrize("format", formats.FORMATS)
def test_a_cut_model_with_stand_ins_exports(format):
    def run(net, x):
        x = net.encoder(x)
        return net.head((x + net.branch(x)).mean(1))

    encoder = nn.TransformerEncoderLayer(16, 4, 8, dropout=0, batch_first=True)
    branch = nn.Sequential(nn.Linear(16, 8), nn.ReLU(), nn.Linear(8, 16))
    model = Computes(run, encoder=encoder, branch=branch, head=nn.Linear(16, 4))
    network = Prunable(model, example := torch.randn(8, 6, 16))
    keep = network.keep.clone()
    for group in network.groups:
        if group.kind != "branch" or "branch" in group.name:
            keep[group.units[0]] = False
    network.cut(network.legalise(keep, torch.zeros(len(keep))))
    small = network.model.eval()
    assert {NarrowAttention, Constant} <= {type(module) for module in small.modules()}
    content, _ = export_bytes(small, [example], format)
    other = torch.randn(3, 11, 16)
    assert_close(loaded(content, format)(other), small(other))


def test_a_half_precision_model_becomes_float32(tmp_path):
    model = nn.Linear(4, 2).bfloat16()
    export(model, [torch.randn(4, 4).bfloat16()], tmp_path / "x.pt2", about={"unit": "m"})
    file = torch.export.load(tmp_path / "x.pt2").module()
    assert model.weight.dtype == torch.bfloat16 and file(torch.ones(1, 4)).dtype == torch.float32
    with zipfile.ZipFile(tmp_path / "x.pt2") as archive:
        (name,) = (name for name in archive.namelist() if name.endswith("about.json"))
        assert json.loads(archive.read(name)) == {"format": 1, "unit": "m"}


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda net, x: net.cnn(x if x.sum() > 0 else -x), "cannot capture Computes"),
        (lambda net, x: net.cnn(x) + torch.rand(4), "random numbers"),
    ],
)
def test_a_failed_export_leaves_the_old_file(function, cause, tmp_path, capfd):
    (file := tmp_path / "small.pt2").write_text("old")
    with pytest.raises(UserError, match=cause):
        export(Computes(function, cnn=cnn()), images(), file)
    assert list(tmp_path.iterdir()) == [file] and file.read_text() == "old"
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("name", "keywords", "cause"),
    [
        ("small.pt", {}, "must end in .onnx or .pt2"),
        ("absent/small.onnx", {}, "there is no folder"),
        ("small.pt2", {"quantize": "int8"}, "is for ONNX"),
        ("small.onnx", {"quantize": "int4"}, "use int8"),
        ("small.onnx", {"quantise": "int8"}, "did you mean quantize"),
        ("small.onnx", {"validation": []}, "length above 0"),
        ("small.onnx", {"samples": 0}, "above 0"),
        ("small.onnx", {"classes": ["a", "b"]}, "2 names, but the model has 4 classes"),
        ("small.onnx", {"about": {"model": cnn}}, "JSON"),
    ],
)
def test_mistakes_are_named(name, keywords, cause, tmp_path):
    with pytest.raises(UserError, match=cause):
        export(cnn(), images(), tmp_path / name, **keywords)
    assert not list(tmp_path.iterdir())


def test_missing_packages_get_the_install_line(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(UserError, match="pip install onnxruntime"):
        export(cnn(), images(), tmp_path / "small.onnx")
    assert export(nn.Linear(2, 2), [torch.ones(2, 2)], tmp_path / "small.pt2").bytes
