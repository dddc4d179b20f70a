"""A branch's convolutions, run one after another with the norms between them folded in."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from bayesnas.kernels.branch import Step
from bayesnas.kernels.cpu import separable
from bayesnas.kernels.cpu.normalisers import SCALE, norm_grads, norm_tables
from bayesnas.kernels.cpu.separable import Conv, Upstream


class Chain:
    """One forward pass up to the last step's norm, and its backward pass."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self.steps = steps
        self.convs = [_conv(step) for step in steps]
        self.tables: list[Any] = [None]  # of the norm before each convolution

    def forward(self, x: Tensor) -> tuple[list[Tensor], Tensor]:
        """Return the input with each convolution's output, and the last output's moments."""
        trace = [x]
        for step, conv in zip(self.steps, self.convs, strict=True):
            first = step.pointwise or step.depthwise
            if conv.channels[0] != trace[-1].shape[1]:
                raise ValueError(f"{first} got {trace[-1].shape[1]} channels")
            y, moments = separable.forward(trace[-1], self.tables[-1], conv)
            trace.append(y)
            if len(trace) <= len(self.steps):
                self.tables.append(norm_tables([step.norm], [moments], y))
        return trace, moments

    def backward(
        self,
        trace: list[Tensor],
        upstream: Upstream,
        into: Tensor | None,
        with_input: bool,
        with_weights: bool,
    ) -> tuple[Tensor | None, list[Tensor | None]]:
        """Return the input's gradient, added to `into`, and those of `Step.weights`, in order.

        The last norm's are left out.
        """
        weight_grads: list[Tensor | None] = []
        for i, conv in reversed(list(enumerate(self.convs))):
            grad, dots, conv_grads = separable.backward(
                upstream,
                trace[i + 1],
                trace[i],
                self.tables[i],
                conv,
                None if i else into,
                with_input or i > 0,
                with_weights,
            )
            weight_grads[:0] = compress(conv_grads, (w is not None for w in conv[:2]))
            if i:
                assert grad is not None
                table = self.tables[i]
                weight_grad, bias_grad, line = norm_grads(table, dots.sum(0, keepdim=True))
                upstream = grad, table[:, SCALE].expand(len(grad), -1).contiguous(), line
                if self.steps[i - 1].affine:
                    weight_grads[:0] = [weight_grad[0], bias_grad[0]]
        return grad, weight_grads


def _conv(step: Step) -> Conv:
    mixer, kernels = (None if x is None else x.weight for x in (step.pointwise, step.depthwise))
    if any(w is not None and (w.dtype != torch.float32 or not w.is_cpu) for w in (mixer, kernels)):
        raise ValueError("Float32 inputs on the CPU need float32 weights on the CPU")
    if mixer is not None and not (in_memory := mixer.movedim(1, -1)).is_contiguous():
        mixer = in_memory.contiguous().movedim(-1, 1)
    sliding: Any = step.depthwise or step.pointwise
    kernels = None if kernels is None else kernels.contiguous()
    return Conv(mixer, kernels, sliding.stride[0], sliding.dilation[0], step.relu)
