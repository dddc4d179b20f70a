"""What comes back is the user's own class, with real, smaller layers."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from bayesnas.compress import Budget, compress
from bayesnas.errors import UserError
from bayesnas.graph.cost import count_macs, count_params
from bayesnas.search import Choice, search
from bayesnas.surgery.plan import Plan
from tests.surgery.checks import Wired, mismatch

QUICK = {"epochs": 1, "cycles": 2, "curvature_samples": 32, "multiple": 1}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def imitating(model, *shape, classes=True):
    inputs = torch.randn(96, *shape)
    with torch.no_grad():
        outputs = copy.deepcopy(model).float().eval()(inputs)
    targets = outputs.argmax(1) if classes else outputs
    return list(zip(inputs.split(32), targets.split(32), strict=True))


def mlp():
    layers = nn.Linear(8, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 16), nn.ReLU()
    return nn.Sequential(*layers, nn.Linear(16, 3)).eval()


class Segmenter(nn.Module):
    def __init__(self):
        super().__init__()
        self.num_features, self.title = 16, "mine"
        self.body, self.head = nn.Conv2d(1, 16, 3, 2, 1), nn.Conv2d(16, 3, 1)

    def features(self, x):
        return self.body(x).relu()

    def forward(self, x):
        return F.interpolate(self.head(self.features(x)), x.shape[-2:], mode="bilinear")


def test_methods_attributes_and_other_sizes():
    model = Segmenter()
    result = compress(model, imitating(model, 1, 8, 8), **QUICK)
    small, large = result.model, torch.randn(2, 1, 32, 20)
    assert type(small) is Segmenter and type(small.body) is nn.Conv2d and small.title == "mine"
    assert small.num_features == small.body.out_channels == small.head.in_channels == 8
    assert small.features(large).shape[1] == 8 and small(large).shape == (2, 3, 32, 20)
    assert all(weight.is_contiguous() for weight in small.parameters())
    assert mismatch(result.dense.model, model, large) == 0


def test_a_recurrent_model_reads_the_last_step_of_any_length():
    model = Wired(
        lambda m, x: m.head((steps := m.lstm(x)[0])[:, steps.size(1) - 1]),
        lstm=nn.LSTM(4, 16, batch_first=True),
        head=nn.Linear(16, 2),
    )
    small = compress(model, imitating(model, 5, 4), **QUICK).model
    longer = torch.randn(3, 11, 4)
    assert type(small.lstm) is nn.LSTM and small.lstm.hidden_size < 16
    torch.testing.assert_close(small(longer), small.head(small.lstm(longer)[0][:, 10]))


@pytest.mark.filterwarnings("ignore:torch.ao.quantization", "ignore:torch.quantize_per_tensor")
def test_its_layers_are_called():
    model, seen = mlp(), []
    model[3].register_forward_hook(lambda module, *_: seen.append(module))
    small, inputs = compress(model, imitating(model, 8), **QUICK).model, torch.randn(16, 8)
    small(inputs)
    assert seen[-1] is small[3]

    statistics = small.train()[1].eval().running_mean.clone()
    small(inputs)
    assert small[1].running_mean.equal(statistics)

    quantised = torch.ao.quantization.quantize_dynamic(small.eval(), {nn.Linear})
    assert sum("quantized" in type(layer).__module__ for layer in quantised) == 3
    assert 0 < mismatch(quantised, small, inputs) < 0.1
    small[5] = nn.Identity()
    assert small(inputs).shape[1] == small[3].out_features


def test_what_is_frozen_stays_so():
    model = Wired(
        lambda m, x: m.layers(x / m.scale), scale=nn.Parameter(torch.ones(1)), layers=mlp()
    )
    for part in model.scale, model.layers[0], model.layers[1]:
        part.requires_grad_(False)
    budget = Budget(macs=0.8)
    small = compress(model, imitating(model, 8), budget=budget, keep=["layers.0"], **QUICK).model
    assert [p.requires_grad for p in small.parameters()] == [
        p.requires_grad for p in model.parameters()
    ]
    assert small.scale == 1
    torch.testing.assert_close(small.layers[1].state_dict(), model.layers[1].state_dict())
    assert small.layers[3].out_features < 16


def test_a_frozen_layer_that_is_cut_keeps_the_rows_that_it_had():
    model = Segmenter()
    model.body.requires_grad_(False)
    result = compress(model, imitating(model, 1, 8, 8), **QUICK)
    assert result.model.body.weight.equal(model.body.weight[result.plan.kept["body.weight"][0]])


def test_a_model_that_is_all_frozen_is_cut_and_repaired():
    model = mlp().requires_grad_(False)
    result = compress(model, imitating(model, 8), **QUICK)
    assert result.macs <= result.dense.macs / 2
    assert not any(parameter.requires_grad for parameter in result.model.parameters())


def test_a_search_leaves_a_frozen_backbone_alone():
    backbone = mlp()[:5].requires_grad_(False)
    model = nn.Sequential(backbone, Choice({"p0.5": nn.Linear(16, 3), "keys": mlp()[5:]}))
    found = search(model, imitating(model, 8), cycles=2)
    assert found.chosen["1"][0] in ("p0.5", "keys")
    torch.testing.assert_close(found.model[0].state_dict(), backbone.state_dict(), rtol=0, atol=0)
    assert not any(parameter.requires_grad for parameter in found.model[0].parameters())


def test_tied_weights_stay_tied():
    model = nn.Sequential(*(nn.Linear(*x) for x in [(4, 16), (16, 16), (16, 16), (16, 3)]))
    model[2].weight = model[1].weight
    result = compress(model, imitating(model, 4), **QUICK)
    assert result.model[2].weight is result.model[1].weight
    assert result.model[2].in_features == result.model[1].in_features < 16
    assert result.params == count_params(result.model)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_the_type_comes_back(dtype):
    model = Segmenter()
    batches = [(inputs.to(dtype), labels) for inputs, labels in imitating(model, 1, 8, 8)]
    small = compress(model.to(dtype), batches, **QUICK).model
    assert {tensor.dtype for tensor in small.state_dict().values()} == {dtype}
    choice = nn.Sequential(Choice({"a": Segmenter(), "b": nn.Conv2d(1, 3, 1)})).to(dtype)
    assert search(choice, batches, cycles=2).model(batches[0][0]).dtype == dtype


def test_a_view_after_a_convolution_is_not_broken_by_channels_last():
    def network(middle):
        return Wired(lambda m, x: m.b(m.a(x).view(len(x), -1)), a=middle, b=nn.Linear(128, 3))

    batches = imitating(model := network(nn.Conv2d(3, 8, 1)), 3, 4, 4)
    assert compress(model, batches, budget=Budget(macs=0.5, latency=1e3), **QUICK).macs <= 384
    choice = Choice({str(k): nn.Conv2d(3, 8, k, padding="same") for k in (1, 3)})
    strided = [(x.contiguous(memory_format=torch.channels_last), y) for x, y in batches]
    assert len(search(network(choice), strided, cycles=2).chosen["a"]) == 1


def test_without_training_nothing_but_the_readers_changes():
    model = Segmenter()
    result = compress(model, imitating(model, 1, 8, 8), epochs=0, multiple=1)
    assert result.macs <= result.dense.macs / 2
    assert result.model.body.weight.equal(model.body.weight[result.plan.kept["body.weight"][0]])
    assert result.score > 0.8 and result.dense.score == 1


def test_a_compressed_model_is_compressed_again_and_the_plans_add_up():
    model = Wired(
        lambda m, x: m.head(((y := m.stem(x)) + 1e-4 * m.branch(y)).relu()),
        stem=nn.Linear(24, 16),
        branch=nn.Sequential(nn.Linear(16, 4), nn.ReLU(), nn.Linear(4, 16)),
        head=nn.Linear(16, 3, bias=False),
    )
    model.stem.weight.data[:, ::2] *= torch.linspace(0, 0.3, 12)
    batches, small, features = imitating(model, 24), model, []
    for _ in range(3):
        result = compress(small, batches, budget=Budget(macs=0.6), epochs=0, cycles=2, multiple=1)
        small = result.model
        features.append(small.stem.in_features)
        assert result.macs == count_macs(small, batches[0][0]) <= 0.6 * result.dense.macs
    assert 24 > features[0] > features[2] and "branch" in result.plan.constants
    fresh = result.plan.apply(copy.deepcopy(model))
    fresh.load_state_dict(small.state_dict())
    assert mismatch(fresh, small, batches[0][0]) == 0 and Plan.of(small) == result.plan
    with pytest.raises(UserError, match="does not fit"):
        result.plan.apply(Segmenter())


@pytest.mark.parametrize("batch_first", [True, False])
def test_a_stock_encoder_loses_heads_and_takes_masks_in_every_mode(batch_first):
    layer = nn.TransformerEncoderLayer(16, 4, 4, 0.0, batch_first=batch_first)
    model = Wired(
        lambda m, x: m.encoder(x if batch_first else x.transpose(0, 1)).mean(int(batch_first)),
        encoder=nn.TransformerEncoder(layer, 2, enable_nested_tensor=batch_first),
    )
    batches = imitating(model, 5, 16, classes=False)
    encoder = compress(model, batches, loss="mse", **QUICK).model.encoder
    assert min(getattr(each.self_attn, "num_heads", 0) for each in encoder.layers) < 4
    tokens, padding = torch.randn(7, 7, 16), torch.arange(7) >= torch.arange(1, 8)[:, None]
    expected = encoder.train()(tokens, src_key_padding_mask=padding)
    with torch.no_grad():
        torch.testing.assert_close(encoder.eval()(tokens, src_key_padding_mask=padding), expected)


WRAPPERS = {
    "weight norm": nn.utils.weight_norm,
    "spectral norm": nn.utils.spectral_norm,
    "parametrised weight norm": nn.utils.parametrizations.weight_norm,
    "parametrised spectral norm": nn.utils.parametrizations.spectral_norm,
}


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize("name", WRAPPERS)
def test_a_normalised_weight_is_cut_as_the_plain_one_that_it_stands_for(name):
    model, inputs = mlp(), torch.randn(96, 8)
    WRAPPERS[name](model[3])
    model.train()(inputs)
    expected = model.eval()(inputs)
    result = compress(model, [(inputs, expected.argmax(1))], epochs=0, cycles=1, multiple=1)
    assert result.macs <= result.dense.macs / 2 and type(result.model[3]) is nn.Linear
    torch.testing.assert_close(result.dense.model(inputs), expected)
    torch.testing.assert_close(model(inputs), expected)


def test_a_stored_activation_and_dropout_that_is_always_on():
    def wiring(m, x):
        m.features = m.layers[:3](x)
        return m.layers[3:](F.dropout(m.features, 0.1))

    model = Wired(wiring, layers=mlp())
    batches = imitating(model, 8)
    model(batches[0][0])
    result = compress(model, batches, **QUICK)
    assert list(result.left_whole) == ["layers.5"]
    result.model(batches[0][0])
    assert result.model.features.shape[1] == result.widths["layers.0"] < 32
