"""Normalise-gate-sum with its backward pass, beside its plain form, for checking and timing."""

import copy
from functools import partial

import torch
from torch import nn

from bayesnas.kernels.branch import Branch, Step
from bayesnas.kernels.gated_sum import gated_sum, plain_gated_sum
from bayesnas.models.operations import OPERATIONS, State

# The number of terms that are only normalised, or of edges with DARTS's four convolutions; then
# the shape of each.
NODES = {
    "first cell": (35, 64, 16, 32, 32),
    "last cell": (35, 64, 64, 8, 8),
    "found": (3, 128, 36, 32, 32),
    "separable, first cell": (5, 64, 16, 32, 32),
    "separable, last cell": (5, 64, 64, 8, 8),
    "separable, found": (1, 96, 36, 32, 32),
}
SMALL_NODES = {"small": (3, 2, 5, 3, 4), "separable, small": (1, 1, 4, 4, 4)}
SEPARABLE = [name for name in OPERATIONS if name.startswith(("sep_", "dil_"))]


def branches_of(layers, x):
    if isinstance(layers, nn.BatchNorm2d):
        return [Branch(x, (Step(layers),))]
    return [operation(State(x)) for operation in layers]


def forward_and_backward(function, edges, inputs, gates, upstream):
    # Views, as PyTorch's operation counter cannot follow a module whose input is a leaf.
    pairs = zip(edges, inputs, strict=True)
    branches = [branch for layers, x in pairs for branch in branches_of(layers, x.view_as(x))]
    lowered = upstream.dtype == torch.bfloat16
    with torch.autocast(upstream.device.type, torch.bfloat16, enabled=lowered):
        out = function(branches, gates[:, : len(branches)])
    return out, *torch.autograd.grad(out, [gates, *inputs, *edges.parameters()], upstream)


def cases(device, small):
    """Each case's name, and its fused, plain and float64 forms."""
    operations = SEPARABLE[::2] if small else SEPARABLE
    for dtype in (torch.float32, torch.bfloat16):
        for name, (count, *shape) in (SMALL_NODES if small else NODES).items():
            torch.manual_seed(0)
            place = partial(
                torch.Tensor.to, device=device, dtype=dtype, memory_format=torch.channels_last
            )
            upstream, *inputs = (
                place(torch.randn(shape)).requires_grad_() for _ in range(count + 1)
            )
            gates = torch.rand(1, count * len(operations), device=device, requires_grad=True)
            edges = nn.ModuleList(
                nn.ModuleList(OPERATIONS[own](shape[1], 1, False) for own in operations)
                if "separable" in name
                else nn.BatchNorm2d(shape[1], affine=False)
                for _ in inputs
            ).to(device, memory_format=torch.channels_last)

            def reference(edges=edges, inputs=inputs, gates=gates, upstream=upstream):
                doubles = copy.deepcopy(edges).double(), [x.double() for x in inputs]
                return forward_and_backward(
                    plain_gated_sum, *doubles, gates.double(), upstream.double()
                )

            fused, plain = (
                partial(forward_and_backward, function, edges, inputs, gates, upstream)
                for function in (gated_sum, plain_gated_sum)
            )
            yield f"gated_sum, {name}, {str(dtype).removeprefix('torch.')}", fused, plain, reference
