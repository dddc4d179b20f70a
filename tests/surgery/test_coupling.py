"""Each kind of wiring that pruning tools are known to miscut."""

import re

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from bayesnas.operators.curvature.base import Rule
from bayesnas.operators.table import OPERATORS
from bayesnas.surgery.prunable import Prunable
from tests.surgery.checks import (
    Wired,
    cut_and_check,
    enliven,
    random_mask,
)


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
    return x.unflatten(1, (2, -1)).transpose(1, 2).reshape(x.shape)


def write_into_slice(m, x):
    y = m.a(x)
    y[:, :, 0] += x[:, :, 0]
    return y


def self_attention(m, x):
    tokens = m.embed(x).flatten(2).transpose(1, 2)
    q, k, v = m.qkv(tokens).view(-1, 36, 3, m.heads, 2).permute(2, 0, 3, 1, 4)
    mixed = (q @ k.transpose(2, 3) + m.position).softmax(-1) @ v
    return m.out(mixed.transpose(1, 2).reshape(-1, 36, 2 * m.heads)).mean(1)


def attention_by(attend):
    def wiring(m, x):
        tokens = m.embed(x).flatten(2).mT
        q, k, v = (f(tokens).unflatten(-1, (-1, 4)).transpose(1, 2) for f in (m.q, m.k, m.v))
        return m.out(attend(q, k, v).transpose(1, 2).flatten(2)).mean(1)

    layers = {"q": nn.Linear(10, 48), "k": nn.Linear(10, 16), "v": nn.Linear(10, 16)}
    return Wired(wiring, embed=conv(3, 10), **layers, out=nn.Linear(48, 5))


def grouped_queries(q, k, v):
    angles = torch.arange(36.0)[:, None].expand(-1, 4)

    def rotated(x):
        return x * angles.cos() + torch.cat([-x[..., 2:], x[..., :2]], -1) * angles.sin()

    return F.scaled_dot_product_attention(rotated(q), rotated(k), v, enable_gqa=True)


def repeated_keys(q, k, v):
    return F.scaled_dot_product_attention(q, *(x.repeat_interleave(3, 1) for x in (k, v)))


def by_einsum(q, k, v):
    k, v = (x.repeat_interleave(3, 1) for x in (k, v))
    return torch.einsum("bhij,bhjd->bhid", torch.einsum("bhid,bhjd->bhij", q, k).softmax(-1), v)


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
            lambda m, x: m.a(x.split(m.parts, 1)[0]) + x[:, m.parts[0] :],
            10,
            a=conv(6, 10),
            parts=[6, 10],
        ),
        [6, 10],
    ),
    "product of branches": (
        lambda: between_convs(lambda m, x: m.a(x) * m.b(x), 9, a=conv(16, 9), b=conv(16, 9, 3)),
        [16, 9],
    ),
    "squeeze-excite": (
        lambda: between_convs(
            lambda m, x: x * m.b(m.a(x.mean((2, 3))).relu()).sigmoid().view(len(x), -1, 1, 1),
            a=nn.Linear(16, 6),
            b=nn.Linear(6, 16),
        ),
        [16, 6],
    ),
    "padded shortcut": (
        lambda: between_convs(
            lambda m, x: m.a(x) + F.pad(x, m.margins),
            24,
            a=conv(16, 24),
            margins=(0, 0, 0, 0, 3, 5),
        ),
        [16, 8],
    ),
    "layer used twice": (
        lambda: between_convs(lambda m, x: m.a(m.a(x).tanh()), a=conv(16, 16)),
        [16],
    ),
    "write into a slice": (lambda: between_convs(write_into_slice, a=conv(16, 16)), [16]),
    "flatten by a view of a stored size": (
        lambda: Wired(
            lambda m, x: m.b(m.a(x).view(-1, m.size)), size=288, a=conv(3, 8), b=nn.Linear(288, 5)
        ),
        [8],
    ),
    "even split": (
        lambda: between_convs(
            lambda m, x: torch.cat([m.a((halves := x.chunk(2, 1))[0]), halves[1]], 1),
            13,
            a=conv(8, 5),
        ),
        [8, 8, 5],
    ),
    "pixel shuffle": (lambda: around(nn.PixelShuffle(2), 4), [4]),
    "pixel unshuffle": (lambda: around(nn.PixelUnshuffle(2), 64), [16]),
    "3-D pools": (
        lambda: between_convs(
            lambda m, x: m.pools(x.unflatten(2, (2, 3))).flatten(2, 3),
            pools=nn.Sequential(nn.MaxPool3d(2, 1), nn.AvgPool3d(1), nn.AdaptiveMaxPool3d(2)),
        ),
        [16],
    ),
    "einsum with a weight": (
        lambda: between_convs(
            lambda m, x: torch.einsum("oc,...chw->...ohw", m.w, x).tanh(),
            7,
            w=nn.Parameter(torch.randn(7, 16)),
        ),
        [16, 7],
    ),
    "product with a weight": (
        lambda: between_convs(
            lambda m, x: (x.movedim(1, -1) @ m.w).tanh().movedim(-1, 1),
            7,
            w=nn.Parameter(torch.randn(16, 7)),
        ),
        [16, 7],
    ),
    "addmm": (
        lambda: Wired(
            lambda m, x: m.head(torch.addmm(m.b, m.stem(x).mean((2, 3)), m.w).tanh()),
            stem=conv(3, 16),
            w=nn.Parameter(torch.randn(16, 7)),
            b=nn.Parameter(torch.randn(7)),
            head=nn.Linear(7, 5),
        ),
        [16, 7],
    ),
    "embedding": (
        lambda: Wired(
            lambda m, x: m.head(m.table((x > 0).long()).tanh()),
            table=nn.Embedding(2, 9),
            head=nn.Linear(9, 5),
        ),
        [9],
    ),
    "rotary, grouped queries": (lambda: attention_by(grouped_queries), [10, 4]),
    "repeated keys": (lambda: attention_by(repeated_keys), [10, 4]),
    "attention by einsum": (lambda: attention_by(by_einsum), [10, 4]),
    "attention heads": (
        lambda: Wired(
            self_attention,
            heads=4,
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
    assert not any(network.locked[group.units].any() for group in groups)
    keep = random_mask(network)
    for group in network.groups:
        keep[group.units[0]], keep[group.units[-1]] = False, True
    cut_and_check(model, network, network.legalise(keep, keep), inputs)


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (lambda: nn.Softmax(1), "mixed by softmax in layer"),
        (lambda: nn.GroupNorm(1, 16), "normalised together by group_norm in layer"),
        (lambda: Wired(lambda _, x: x.sort(1).values), "no rule for sort in layer"),
        (
            lambda: Wired(lambda m, x: F.conv2d(x, m.w.tanh()), w=conv(16, 16).weight),
            "layer computes its weight",
        ),
        (
            lambda: Wired(lambda _, x: F.rms_norm(x.movedim(1, -1), [16]).movedim(-1, 1)),
            "normalised together by rms_norm in layer",
        ),
        (
            lambda: Wired(lambda _, x: x * x.pow(2).mean(1, True).rsqrt()),
            "normalised together by mean in layer",
        ),
        (lambda: nn.ChannelShuffle(2), "channel_shuffle in layer picks values by their position"),
        (
            lambda: Wired(lambda _, x: x.view(-1, 16, 6, 6)),
            "Wired.forward, line 26, fails at another width",
        ),
        (
            lambda: Wired(lambda _, x: x / x.shape[1]),
            "the model computes with this width: a cut changes head",
        ),
    ],
)
def test_what_cannot_be_cut_is_left_whole_and_named(layer, reason):
    network = Prunable(around(layer()), torch.randn(2, 3, 6, 6))
    assert re.sub(r"line \d+", "line 26", network.left_whole["stem"]).startswith(reason)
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


def test_every_operator_has_each_rule_or_says_why_not():
    for name, entry in OPERATORS.items():
        assert callable(entry.channels) or entry.channels.why, name
        assert isinstance(entry.curvature, Rule) or entry.curvature.why, name


def test_a_squeeze_keeps_two_channels():
    model = Wired(
        lambda m, x: m.b(F.adaptive_avg_pool2d(m.a(x), 1).squeeze()),
        a=conv(3, 4),
        b=nn.Linear(4, 2),
    )
    network = Prunable(model, torch.randn(2, 3, 4, 4))
    network.cut(network.legalise(~network.keep, network.keep))
    assert network.widths()["a"] == 2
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
    keep = network.keep.index_fill(0, outer, False)
    cut_and_check(model, network, network.legalise(keep, keep), inputs)
    assert {name.split(".")[0] for name, _ in network.model.named_parameters()} == {"stem", "head"}
