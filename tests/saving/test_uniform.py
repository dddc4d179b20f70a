"""With `uniform`, repeated blocks stay alike and a Hugging Face config stays true."""

import copy

import pytest
import torch
from torch import nn

from bayesnas import load, save
from bayesnas.compress import compress
from bayesnas.errors import UserError
from bayesnas.surgery.plan import Plan
from bayesnas.surgery.prunable import Prunable
from bayesnas.task import Batch
from tests.surgery.checks import Wired, random_mask, refitted

hf = pytest.importorskip("transformers")

from tests.saving.families import SIZES, bert, gpt2, llama, logits, qwen2, t5, text  # noqa: E402
from tests.saving.test_new_process import note_outputs, run_python  # noqa: E402

CUT = {"epochs": 0, "cycles": 2, "multiple": 1, "uniform": True}

FROM_PRETRAINED = """
import pathlib, sys
sys.modules["bayesnas"] = None  # importing it now fails
import torch, transformers

for folder in sorted(pathlib.Path(sys.argv[1]).iterdir()):
    kind = getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0])
    model, faults = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(faults.values()), faults
    batch, expected = torch.load(folder / "expected.pt")
    torch.testing.assert_close(model(**batch).logits, expected)
    print(folder.name)
"""


def assert_config_is_true(model, batch):
    rebuilt = type(model)(type(model.config).from_dict(model.config.to_dict())).eval()
    rebuilt.load_state_dict(model.state_dict())
    torch.testing.assert_close(logits(rebuilt, batch), logits(model, batch))


def resnet(**sizes):
    sizes = {"embedding_size": 4, "hidden_sizes": [32, 64], "depths": [2, 1]} | sizes
    return hf.ResNetForImageClassification(hf.ResNetConfig(**sizes))


def images():
    return {"pixel_values": torch.randn(8, 3, 16, 16)}


def test_uniform_results_load_by_from_pretrained_without_this_package(tmp_path):
    for build in bert, llama, qwen2:
        name, model, budget = build.__name__, build().eval(), 0.9 if build is bert else 0.5
        small = compress(model, [text()], budget=budget, **CUT).model
        entry = "intermediate_size" if name == "bert" else "num_key_value_heads"
        assert getattr(small.config, entry) < getattr(model.config, entry)
        small.save_pretrained(tmp_path / name)
        note_outputs(small, text(), tmp_path / name)
    assert run_python("-c", FROM_PRETRAINED, tmp_path) == ["bert", "llama", "qwen2"]


@pytest.mark.parametrize(
    ("build", "draw", "budget", "changed"),
    [
        (gpt2, text, 0.7, {"n_inner"}),
        (t5, lambda: text("decoder_input_ids"), 0.35, {"d_ff", "num_heads"}),
        (resnet, images, 0.3, {"embedding_size", "hidden_sizes.0", "hidden_sizes.1"}),
    ],
    ids=["an entry that was None", "heads of a stated size", "a list"],
)
def test_the_entries_are_found_by_trial(build, draw, budget, changed):
    before = copy.deepcopy((model := build().eval()).config)
    result = compress(model, [draw()], budget=budget, **CUT)
    assert {name.removeprefix("config.") for name in result.plan.configs} == changed
    assert result.macs <= budget * result.dense.macs and model.config == before
    assert_config_is_true(result.model, draw())


def test_only_numbers_of_heads_that_the_config_accepts_are_legal():
    network = Prunable(llama().eval(), Batch((text()["input_ids"],)), uniform=True)
    first, second = (group.units for group in network.groups if group.channels_per_unit > 1)
    kept = []
    for count in 1, 2, 3:
        keep = torch.ones_like(network.keep)
        keep[first[count:]] = keep[second[1:]] = False
        keep = network.legalise(keep, torch.rand(len(keep)))
        kept.append((int(keep[first].sum()), int(keep[second].sum())))
    assert kept == [(1, 1), (2, 2), (4, 4)]  # 6 query heads do not divide a width of 32


def test_what_the_config_cannot_express_stays_whole_and_bounds_the_budget():
    result = compress(bert().eval(), [text()], budget=0.9, **CUT)
    assert "config cannot express" in result.left_whole["bert.encoder.layer.0.attention.self.key"]
    with pytest.raises(UserError, match=r"the smallest network has .*config cannot express"):
        compress(bert().eval(), [text()], budget=0.5, **CUT)


def test_a_kept_layer_keeps_its_like_whole():
    keep = ["model.layers.1.mlp"]
    small = compress(llama().eval(), [text()], budget=0.8, keep=keep, **CUT).model
    assert small.config.intermediate_size == 16
    assert_config_is_true(small, text())


def test_trained_compressed_again_and_saved_by_us(tmp_path):
    batches = [(batch := text()) | {"labels": batch["input_ids"]}]
    small = compress(qwen2(), batches, budget=0.6, **CUT | {"epochs": 2, "distil": 0}).model
    save(small := compress(small, batches, budget=0.7, **CUT).model, tmp_path)
    loaded = load(tmp_path, dense := qwen2())
    assert loaded.config == small.config != dense.config and loaded.config.head_dim == 4
    assert_config_is_true(loaded, text())


def test_a_model_inside_the_users_own():
    body = hf.BertModel(hf.BertConfig(num_attention_heads=4, **SIZES))
    model = Wired(lambda m, x: m.head(m.body(x).pooler_output), body=body, head=nn.Linear(32, 2))
    result = compress(model.eval(), [text()["input_ids"]], budget=0.9, **CUT)
    body = result.model.body
    assert list(result.plan.configs) == ["body.config.intermediate_size"]
    hf.BertModel(body.config).load_state_dict(body.state_dict())


def test_a_config_that_is_wrong_already_is_refused():
    model = bert()
    model.classifier = nn.Linear(32, 5)
    with pytest.raises(UserError, match=r"classifier.weight is \[5, 32\], but \[2, 32\] by the"):
        compress(model, [text()], **CUT)


def test_widths_that_the_config_cannot_express_together_are_reported():
    model = resnet(layer_type="basic", embedding_size=8, hidden_sizes=[12], depths=[1]).eval()
    network = Prunable(model, Batch((images()["pixel_values"],)), uniform=True)
    keep = torch.ones_like(network.keep)
    for group in network.groups:
        if group.kind == "channels":
            keep[group.units[5:]] = False  # between equal widths the class builds no shortcut
    with pytest.warns(UserWarning, match="does not describe this cut"):
        network.cut(network.legalise(keep, torch.rand(len(keep))))


def test_a_plan_sets_only_numbers_in_a_config():
    for name in "config.architectures.x", "config.__class__", "bert.encoder.config.hidden_size":
        with pytest.raises(UserError, match=f"it has no {name}"):
            Plan(configs={name: 1}).apply(bert())


def test_repeated_blocks_of_any_model_stay_alike():
    def block():
        layers = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 8, bias=False))
        return Wired(lambda m, x: x + m.layers(x), layers=layers)

    model, inputs = nn.Sequential(nn.Linear(6, 8), block(), block(), block()), torch.randn(32, 6)
    for uniform in True, False:
        network = Prunable(model, inputs, uniform=uniform)
        network.cut(random_mask(network), refitted(network, inputs))
        blocks = network.model[1:]
        shapes = {tuple(x.shape for x in each.state_dict().values()) for each in blocks}
        assert (len(shapes) == 1) == uniform and network.plan.kept
        assert (
            bool(network.plan.biases or network.plan.constants or network.plan.features) != uniform
        )
