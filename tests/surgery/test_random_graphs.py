"""Cut equals masked, and predicted cost equals counted, whatever the wiring."""

import copy

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from bayesnas.surgery.prunable import Prunable
from tests.surgery.checks import (
    Wired,
    assert_costs_are_exact,
    carried,
    enliven,
    masked_original,
    mismatch,
    random_mask,
    refitted,
)

KINDS = ["conv", "depthwise", "grouped", "add", "product", "concat", "split", "pad", "residual"]
PICK = st.integers(0, 9)
STEPS = st.lists(st.tuples(st.sampled_from(KINDS), PICK, st.integers(1, 4)), min_size=2, max_size=7)


def block(inputs, outputs, groups=1):
    conv = nn.Conv2d(inputs, outputs, 3, padding=1, groups=groups, bias=outputs % 3 == 0)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


def step(kind, width, other, size):
    """A module, its wiring with the last tensor `x` and an earlier one `y`, and its width."""
    return {
        "conv": (block(width, 4 * size), lambda f, x, y: f(x).sigmoid(), 4 * size),
        "depthwise": (block(width, width, width), lambda f, x, y: F.silu(f(x)), width),
        "grouped": (block(width, 8, 4 if width % 4 == 0 else 2), lambda f, x, y: f(x).relu_(), 8),
        "add": (block(other, width), lambda f, x, y: f(y) + x, width),
        "product": (block(other, width), lambda f, x, y: x * f(y).tanh(), width),
        "concat": (nn.Identity(), lambda f, x, y: torch.cat([y, x], 1), width + other),
        "split": (
            block(width // 2, width // 2),
            lambda f, x, y: torch.cat([x[:, x.shape[1] // 2 :], f(x.chunk(2, 1)[0])], 1),
            width,
        ),
        "pad": (
            block(width, width + 2 * size),
            lambda f, x, y: F.pad(x, (0, 0, 0, 0, *f.margins)) + f(x),
            width + 2 * size,
        ),
        "residual": (
            nn.Sequential(block(width, 3 * size), nn.GELU(), block(3 * size, width)),
            lambda f, x, y: f(x).add_(x).relu_(),
            width,
        ),
    }[kind]


def build(steps):
    widths, modules, wirings = [8], nn.ModuleList(), []
    for kind, pick, size in steps:
        module, wiring, width = step(kind, widths[-1], widths[pick % len(widths)], size)
        module.margins = size, size
        wirings.append((wiring, pick % len(widths)))
        modules.append(module)
        widths.append(width)

    def forward(model, x):
        tensors = [model.stem(x)]
        for module, (wiring, earlier) in zip(model.steps, wirings, strict=True):
            tensors.append(wiring(module, tensors[-1], tensors[earlier]))
        return model.head(F.adaptive_avg_pool2d(tensors[-1], (2, 3)).view(len(x), -1))

    return Wired(forward, stem=block(2, 8), steps=modules, head=nn.Linear(widths[-1] * 6, 3))


@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(steps=STEPS, seed=st.integers(0, 999), share=st.sampled_from([0.2, 0.6, 0.9]))
def test_cut_equals_masked_and_costs_what_was_predicted(steps, seed, share):
    torch.manual_seed(seed)
    inputs = torch.randn(4, 2, 2, 3)
    model = enliven(build(steps), inputs)
    network = Prunable(model, inputs)
    keep = random_mask(network, share)
    reference = masked_original(model, network, keep)
    network.cut(keep)
    assert type(network.model) is Wired
    larger = torch.randn(1, 2, 7, 5)
    for batch in inputs, larger:
        assert reference is None or mismatch(network.model, reference, batch) < 1e-4
    assert_costs_are_exact(network, inputs)
    network.cut(random_mask(network, 0.7), carried(network, inputs))
    assert_costs_are_exact(network, inputs)

    # Mapped anew, it can be cut again, and the plans add up.
    again = Prunable(network.model, inputs)
    again.cut(random_mask(again, 0.8), refitted(again, inputs))
    assert_costs_are_exact(again, inputs)
    fresh = network.plan.then(again.plan).apply(copy.deepcopy(model))
    fresh.load_state_dict(again.model.state_dict())
    assert mismatch(fresh, again.model, larger) == 0
