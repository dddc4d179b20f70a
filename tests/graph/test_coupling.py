"""Each kind of wiring that pruning tools are known to miscut."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from bayesnas.graph.compare import mismatch
from bayesnas.graph.prunable import Prunable
from tests.graph.checks import Wired, assert_costs_are_exact, cut_and_check, enliven, random_mask


def conv(inputs, outputs, kernel=1, **options):
    return nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, **options)


def between_convs(wiring, outputs=16, **parts):
    """A stem of 16 channels, `wiring`, and a layer that reads `outputs` channels."""
    return Wired(
        lambda m, x: m.head(wiring(m, m.stem(x))).mean((2, 3)),
        stem=conv(3, 16, 3),
        head=conv(outputs, 5),
        **parts,
    )


def around(layer, outputs=16):
    return between_convs(lambda m, x: m.layer(x), outputs, layer=layer)


def shuffle(_, x):
    return x.view(x.shape[0], 2, 8, 6, 6).transpose(1, 2).reshape(-1, 16, 6, 6)


def write_into_slice(m, x):
    y = m.a(x)
    y[:, :4] += x[:, :4]
    return y


def self_attention(m, x):
    tokens = m.embed(x).flatten(2).transpose(1, 2)
    q, k, v = m.qkv(tokens).view(-1, 36, 3, 4, 2).permute(2, 0, 3, 1, 4)
    mixed = (q @ k.transpose(2, 3) + m.position).softmax(-1) @ v
    return m.out(mixed.transpose(1, 2).reshape(-1, 36, 8)).mean(1)


# The model, and the number of units in each group of channels.
WIRINGS = {
    "sigmoid": (lambda: around(nn.Sigmoid()), [16]),
    "prelu": (lambda: around(nn.PReLU(16)), [16]),
    "glu": (lambda: around(nn.GLU(1), 8), [8]),
    "depthwise": (lambda: around(conv(16, 16, 3, groups=16)), [16]),
    "depthwise with a multiplier": (lambda: around(conv(16, 32, 3, groups=16), 32), [16]),
    "many groups": (lambda: around(conv(16, 24, 3, groups=8), 24), [8]),
    "two groups": (lambda: around(conv(16, 12, 3, groups=2), 12), [8, 6]),
    "group norm": (lambda: around(nn.GroupNorm(4, 16)), [4]),
    "transposed": (lambda: around(nn.ConvTranspose2d(16, 10, 2, 2), 10), [16, 10]),
    "shuffle": (lambda: between_convs(shuffle), [8]),
    "concat": (
        lambda: between_convs(lambda m, x: torch.cat([x, m.a(x), x], 1), 39, a=conv(16, 7)),
        [16, 7],
    ),
    "split": (
        lambda: between_convs(
            lambda m, x: m.a(x.split([6, 10], 1)[0]) + x[:, 6:], 10, a=conv(6, 10)
        ),
        [6, 10],
    ),
    "product of branches": (
        lambda: between_convs(lambda m, x: m.a(x) * m.b(x), 9, a=conv(16, 9), b=conv(16, 9, 3)),
        [16, 9],
    ),
    "squeeze-excite": (
        lambda: between_convs(
            lambda m, x: x * m.b(m.a(x.mean((2, 3))).relu()).sigmoid().view(-1, 16, 1, 1),
            a=nn.Linear(16, 6),
            b=nn.Linear(6, 16),
        ),
        [16, 6],
    ),
    "padded shortcut": (
        lambda: between_convs(
            lambda m, x: m.a(x) + F.pad(x, (0, 0, 0, 0, 3, 5)), 24, a=conv(16, 24)
        ),
        [16, 8],
    ),
    "layer used twice": (
        lambda: between_convs(lambda m, x: m.a(m.a(x).tanh()), a=conv(16, 16)),
        [16],
    ),
    "write into a slice": (lambda: between_convs(write_into_slice, a=conv(16, 16)), [12, 12]),
    "flatten by a fixed-size view": (
        lambda: Wired(lambda m, x: m.b(m.a(x).view(-1, 288)), a=conv(3, 8), b=nn.Linear(288, 5)),
        [8],
    ),
    "attention heads": (
        lambda: Wired(
            self_attention,
            embed=conv(3, 10),
            qkv=nn.Linear(10, 24),
            position=nn.Parameter(torch.randn(4, 36, 36)),
            out=nn.Linear(8, 5),
        ),
        [10, 4],
    ),
}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("name", WIRINGS)
def test_cut_equals_masked(name):
    build, sizes = WIRINGS[name]
    inputs = torch.randn(3, 3, 6, 6)
    model = enliven(build(), inputs)
    network = Prunable(model, inputs)
    groups = [group for group in network.groups if group.kind == "channels"]
    assert [len(group.units) for group in groups] == sizes
    keep = random_mask(network)
    for group in network.groups:
        keep[group.units[0]], keep[group.units[-1]] = False, True
    cut_and_check(model, network, keep, inputs)


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (lambda: nn.Softmax(1), "mixed by softmax in layer"),
        (lambda: nn.GroupNorm(1, 16), "normalised together by group_norm in layer"),
        (lambda: Wired(lambda _, x: x.sort(1).values), "no rule for sort in layer"),
        (
            lambda: Wired(lambda m, x: F.conv2d(x, m.w.tanh()), w=conv(16, 16).weight),
            "layer computes or shares its weight",
        ),
    ],
)
def test_what_cannot_be_cut_is_left_whole_and_named(layer, reason):
    network = Prunable(around(layer()), torch.randn(2, 3, 6, 6))
    assert network.left_whole["stem"] == reason
    assert network.left_whole["head"] == "the model's output"
    network.cut(random_mask(network, 0.1))
    assert network.widths()["stem"] == 16


def test_layers_beside_a_recurrent_one_are_cut():
    model = Wired(
        lambda m, x: m.head(m.lstm(x)[0][:, -1]),
        lstm=nn.LSTM(3, 6, batch_first=True),
        head=nn.Sequential(nn.Linear(6, 12), nn.ReLU(), nn.Linear(12, 2)),
    )
    inputs = torch.randn(3, 5, 3)
    network = Prunable(model, inputs)
    cut_and_check(model, network, random_mask(network), inputs)


def test_heads_and_widths_of_a_stock_transformer_layer():
    model, inputs = nn.TransformerEncoderLayer(16, 4, 24, batch_first=True), torch.randn(3, 5, 16)
    network = Prunable(model, inputs)
    channels = [(len(g.units), g.channels_per_unit) for g in network.groups if g.kind != "branch"]
    assert channels == [(4, 4), (24, 1)]
    keep = network.keep.clone()
    keep[[1, 2, 7, 9]] = False
    cut_and_check(model, network, keep, inputs)
    assert network.model.self_attn.in_proj_weight.shape == (24, 16)


def test_layer_norm_is_cut_on_request_as_if_built_narrower():
    def build(width):
        return nn.Sequential(nn.Linear(4, width), nn.LayerNorm(width), nn.Linear(width, 2))

    inputs = torch.randn(3, 7, 4)
    model = enliven(build(10), inputs)
    assert "layer_norm" in Prunable(model, inputs).left_whole["0"]
    network = Prunable(model, inputs, cut_layer_norms=True)
    assert network.cut(torch.arange(10) % 3 > 0).mismatch < 1e-5
    narrow = build(6)
    narrow.load_state_dict(network.model.state_dict())
    assert mismatch(network.model, narrow, inputs) == 0
    assert_costs_are_exact(network, inputs)


def test_a_channel_cut_to_width_one_survives_a_squeeze():
    model = Wired(
        lambda m, x: m.b(F.adaptive_avg_pool2d(m.a(x), 1).squeeze()),
        a=conv(3, 4),
        b=nn.Linear(4, 2),
    )
    network = Prunable(model, torch.randn(2, 3, 4, 4))
    network.cut(torch.tensor([False, True, False, False]))
    assert network.model(torch.randn(5, 3, 4, 4)).shape == (5, 2)


def test_a_removed_branch_takes_its_inner_branches_and_in_place_writes_along():
    def wiring(m, x):
        y = m.norm(x)
        mask = y.new_zeros(6, 6)
        mask[:3] = 1
        y = m.a(y * mask)
        return x + m.c(y + m.b(y))

    parts = {name: conv(16, 16) for name in "abc"}
    model, inputs = between_convs(wiring, norm=nn.BatchNorm2d(16), **parts), torch.randn(3, 3, 6, 6)
    network = Prunable(model, inputs)
    outer = network.groups[-1].units
    cut_and_check(model, network, network.keep.index_fill(0, outer, False), inputs)
    assert {name.split(".")[0] for name in network.model.state_dict()} == {"stem", "head"}
