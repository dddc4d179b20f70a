"""Normalise-gate-sum with its backward pass, beside its plain form, for checking and timing."""

import copy
from functools import partial

import torch
from torch import nn

from bayesnas.kernels.branch import Branch, Step
from bayesnas.kernels.gated_sum import gated_sum, plain_gated_sum

# Branches, then the shape of each.
NODES = {
    "first cell": (35, 64, 16, 32, 32),
    "last cell": (35, 64, 64, 8, 8),
    "found": (3, 128, 36, 32, 32),
}
SMALL_NODES = {"small": (3, 2, 5, 3, 4)}


def forward_and_backward(function, norms, inputs, gates, upstream):
    # Views, as PyTorch's operation counter cannot follow a module whose input is a leaf.
    branches = [Branch(x.view_as(x), (Step(norm),)) for x, norm in zip(inputs, norms, strict=True)]
    out = function(branches, gates)
    return out, *torch.autograd.grad(out, [gates, *inputs], upstream)


def cases(device, small):
    """Each case's name, and its fused, plain and float64 forms."""
    for dtype in (torch.float32, torch.bfloat16):
        for name, (count, *shape) in (SMALL_NODES if small else NODES).items():
            torch.manual_seed(0)
            place = partial(
                torch.Tensor.to, device=device, dtype=dtype, memory_format=torch.channels_last
            )
            upstream, *inputs = (
                place(torch.randn(shape)).requires_grad_() for _ in range(count + 1)
            )
            gates = torch.rand(1, count, device=device, requires_grad=True)
            norms = nn.ModuleList(nn.BatchNorm2d(shape[1], affine=False) for _ in inputs).to(device)

            def reference(norms=norms, inputs=inputs, gates=gates, upstream=upstream):
                doubles = copy.deepcopy(norms).double(), [x.double() for x in inputs]
                return forward_and_backward(
                    plain_gated_sum, *doubles, gates.double(), upstream.double()
                )

            fused, plain = (
                partial(forward_and_backward, function, norms, inputs, gates, upstream)
                for function in (gated_sum, plain_gated_sum)
            )
            yield f"gated_sum, {name}, {str(dtype).removeprefix('torch.')}", fused, plain, reference
