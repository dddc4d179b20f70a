"""The fused moments of patches, against a float64 matrix from `unfold`."""

from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from bayesnas.curvature.gram import Gram
from bayesnas.curvature.kronecker import kronecker_factors
from bayesnas.curvature.stream import Estimator
from bayesnas.kernels.patches import Patches
from bayesnas.task import Batch, Task
from bayesnas.uncertainty.layers import dense_layers
from tests.kernels.triton_tools import compile_for_gpus, needs_triton, run_interpreted
from tools.benchmarks.patches import patches_of

pytestmark = needs_triton
never_built = mock.patch.object(Patches, "matrix", side_effect=AssertionError("it was built"))

# The images' shape, the groups, the rows of each batch, the most entries and `unfold`'s keywords.
CASES = {
    "ragged tiles": ((2, 9, 5, 4), 1, 35, 10**6, {"kernel_size": 3, "padding": 1}),
    "blocks and groups": ((2, 10, 7, 6), 2, 9, 700, {"kernel_size": (3, 2), "stride": 2}),
    "depthwise, split": ((3, 2, 9, 9), 2, 150, 10**6, {"kernel_size": 2, "dilation": 2}),
}


def check_moments(name, dtype=torch.float32, mean=0.0):
    shape, groups, count, entries, geometry = CASES[name]
    torch.manual_seed(0)
    images = (torch.randn(shape) + mean).to(dtype)
    everything = functional.unfold(images.double(), **geometry).mT.flatten(0, 1)
    rows, weights = torch.randint(len(everything), (2, count)), torch.rand(2, count)
    patches = patches_of(images, groups, **geometry)
    width = everything.shape[1] // groups
    gram = Gram(images, groups, width, entries, patches.places.shape[1])
    with never_built:
        for own, weight in zip(rows, weights, strict=True):
            gram.add(patches._replace(rows=own), weight)

    matrices = everything[rows.flatten()].view(-1, groups, width).movedim(0, 2)
    weights = weights.flatten().double()
    wanted = torch.stack([x.cov(correction=0, aweights=weights) for x in matrices])
    assert_close(gram.mean.double(), matrices @ weights / weights.sum(), rtol=1e-5, atol=1e-5)
    assert (len(gram.spans) > 1) == (entries < 10**6)
    for span, block in zip(gram.spans, gram.blocks(centred=True), strict=True):
        assert_close(block.double(), wanted[:, span, span], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "case",
    [
        ("ragged tiles",),
        ("blocks and groups", torch.float32, 1000.0),
        ("depthwise, split", torch.bfloat16),
    ],
)
def test_moments_match_float64(case):
    run_interpreted(check_moments, *case)


def input_factors():
    torch.manual_seed(0)
    layers = nn.Conv1d(2, 4, 3, padding="same"), nn.ConvTranspose1d(4, 2, 4, 2, 1)
    model, batch = nn.Sequential(*layers, nn.Flatten()), Batch((torch.randn(3, 2, 5),))
    task = Task(labelled=False)
    estimator = Estimator("factored", task, torch.Generator().manual_seed(0))
    found = kronecker_factors(model, dense_layers(model, task, batch), [batch], 3, estimator)
    return [list(factors.inputs.blocks(centred=False)) for factors in found.values()]


def fused_input_factors():
    with never_built:
        return input_factors()


def test_a_networks_factors_are_those_of_the_plain_path():
    wanted = input_factors()
    assert len(wanted) == 2
    assert_close(run_interpreted(fused_input_factors), wanted)


def launch():
    images = torch.zeros(2, 8, 4, 4)
    patches = patches_of(images, 1, kernel_size=3)
    Gram(images, 1, 72, 10**6, 9).add(patches, torch.ones(len(patches.rows)))


def test_the_kernels_compile_for_tensor_cores():
    launches = compile_for_gpus(launch)
    assert len({(x.kernel, x.capability) for x in launches}) == 2 * 2
    for x in launches:
        assert "atom." not in x.ptx
        assert ("mma." in x.ptx) == (x.kernel == "patch_products_kernel")
