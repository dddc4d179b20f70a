"""A branch's convolutions, run one after another with the norms between them folded in."""

from collections.abc import Sequence
from itertools import compress

import torch
from torch import Tensor

from bayesnas.kernels.branch import Step
from bayesnas.kernels.cpu import separable
from bayesnas.kernels.cpu.separable import Conv, Upstream
from bayesnas.kernels.norms import Normalisers, normalisers, uses_batch


class Chain:
    """One forward pass up to the last step's norm, and its backward pass."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self.steps = steps
        self.convs = [_conv(step) for step in steps]
        self.norms: list[Normalisers] = []
        self.affines: list[Tensor | None] = [None]

    def forward(self, x: Tensor) -> tuple[list[Tensor], Tensor]:
        """Return the input with each convolution's output, and the last output's moments."""
        trace = [x]
        for step, conv in zip(self.steps, self.convs, strict=True):
            first = step.pointwise or step.depthwise
            if conv.channels[0] != trace[-1].shape[1]:
                raise ValueError(f"{first} got {trace[-1].shape[1]} channels")
            y, moments = separable.forward(trace[-1], self.affines[-1], conv)
            trace.append(y)
            if len(trace) <= len(self.steps):
                norm = normalisers([step.norm], [moments] if uses_batch(step.norm) else [], y)
                self.norms.append(norm)
                self.affines.append(torch.cat([norm.scale, norm.shift, norm.mean]))
        return trace, moments

    def backward(
        self, trace: list[Tensor], upstream: Upstream, into: Tensor | None, with_weights: bool
    ) -> tuple[Tensor, list[Tensor | None]]:
        """Return the input's gradient, added to `into`, and those of `Step.weights`, in order.

        The last norm's are left out.
        """
        weight_grads: list[Tensor | None] = []
        for i, conv in reversed(list(enumerate(self.convs))):
            grad, dots, conv_grads = separable.backward(
                upstream,
                trace[i + 1],
                trace[i],
                self.affines[i],
                conv,
                None if i else into,
                with_weights,
            )
            weight_grads[:0] = compress(conv_grads, (w is not None for w in conv[:2]))
            if i:
                norm = self.norms[i - 1]
                weight_grad, bias_grad, line = norm.backward(dots.sum(0, keepdim=True))
                upstream = grad, norm.scale.repeat(len(grad), 1), line
                if self.steps[i - 1].affine:
                    weight_grads[:0] = [weight_grad[0], bias_grad[0]]
        return grad, weight_grads


def _conv(step: Step) -> Conv:
    mixer, depthwise = None if step.pointwise is None else step.pointwise.weight, step.depthwise
    if depthwise is None:
        conv = Conv(mixer, None, 1, 1, step.relu)
    else:
        conv = Conv(mixer, depthwise.weight, depthwise.stride[0], depthwise.dilation[0], step.relu)
    for weight in conv[:2]:
        if weight is not None and not (
            weight.dtype == torch.float32 and weight.is_cpu and weight.is_contiguous()
        ):
            raise ValueError("Float32 inputs on the CPU need dense float32 weights on the CPU")
    return conv
