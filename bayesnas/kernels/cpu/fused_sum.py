"""The forward and backward pass of `gated_sum` on a CPU.

No branch is ever normalised in memory: its norm and gate become one weight for each image and
channel. The branches' convolutions run here too, so that a norm between two of them is
applied as the second reads its input, and its gradient as the first reads its own.
"""

from collections.abc import Sequence
from functools import reduce
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from bayesnas.kernels.branch import Branch, Step, check_shapes
from bayesnas.kernels.cpu import sums
from bayesnas.kernels.cpu.chain import Chain
from bayesnas.kernels.cpu.normalisers import BIAS, MEAN, SCALE, SHIFT, norm_grads, norm_tables
from bayesnas.kernels.norms import uses_batch


def fused_sum(branches: Sequence[Branch], gates: Tensor | None) -> Tensor:
    dtype = reduce(torch.promote_types, {branch.input.dtype for branch in branches})
    inputs = {id(branch.input): branch.input for branch in branches}
    slots = {key: slot for slot, key in enumerate(inputs)}
    plan = [(slots[id(branch.input)], branch.steps) for branch in branches]
    images = [x.to(dtype).contiguous(memory_format=torch.channels_last) for x in inputs.values()]
    weights = [w for branch in branches for step in branch.steps for w in step.weights()]
    gates = images[0].new_ones(1, len(branches)) if gates is None else gates
    return _FusedSum.apply(plan, gates.float(), *images, *weights)


class _FusedSum(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        plan: list[tuple[int, tuple[Step, ...]]],
        gates: Tensor,
        *tensors: Tensor,
    ) -> Tensor:
        branches = [Branch(tensors[slot], steps) for slot, steps in plan]
        traces, moments, ctx.chains = [], {}, {}
        for k, branch in enumerate(branches):
            if branch.convolves:
                ctx.chains[k] = Chain(branch.steps)
                trace, moments[k] = ctx.chains[k].forward(branch.input)
            else:
                trace = [branch.input]
            traces.append(trace)
        terms = [trace[-1] for trace in traces]
        check_shapes(branches, [term.shape for term in terms], gates)

        measured = [k for k, branch in enumerate(branches) if uses_batch(branch.norm)]
        if missing := [k for k in measured if k not in moments]:
            moments.update(zip(missing, sums.moments([terms[k] for k in missing]), strict=True))
        images = [moments.get(k) for k in range(len(branches))]
        norms = norm_tables([branch.norm for branch in branches], images, terms[0])
        factors = gates.T.expand(-1, len(terms[0]))[:, :, None]
        weights = (factors * norms[:, None, SCALE]).contiguous()
        bias = (factors * norms[:, None, SHIFT]).sum(0).contiguous()

        ctx.plan, ctx.norms, ctx.weights = plan, norms, weights
        ctx.lengths = [len(trace) for trace in traces]
        # The weights are saved only so that autograd notices if one is changed in place.
        ctx.save_for_backward(gates, *(y for trace in traces for y in trace), *tensors)
        return sums.weighted_sum(terms, weights, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        plan, norms, weights = ctx.plan, ctx.norms, ctx.weights
        saved = iter(ctx.saved_tensors)
        gates = next(saved)
        traces = [list(islice(saved, length)) for length in ctx.lengths]
        terms = [trace[-1] for trace in traces]
        grad = grad.contiguous(memory_format=torch.channels_last)

        dots = sums.dots(grad, terms, norms[:, MEAN].contiguous())
        gate_grad = None
        if ctx.needs_input_grad[1]:
            parts = norms[:, None, [BIAS, SCALE]]
            gate_grad = (dots * parts).sum((2, 3)).T.sum_to_size(gates.shape)
        *affine_grads, lines = norm_grads(norms, (dots * gates.T[:, :, None, None]).sum(1))

        input_grads: list[Any] = [None] * (1 + max(slot for slot, _ in plan))
        if direct := [k for k in range(len(plan)) if k not in ctx.chains]:
            rows = slice(None) if len(direct) == len(plan) else direct
            grads = sums.term_grads(grad, [terms[k] for k in direct], weights[rows], lines[rows])
            for k, new in zip(direct, grads, strict=True):
                old = input_grads[plan[k][0]]
                input_grads[plan[k][0]] = new if old is None else old.add_(new)

        with_weights = any(ctx.needs_input_grad[2 + len(input_grads) :])
        weight_grads: list[Tensor | None] = []
        for k, (slot, steps) in enumerate(plan):
            if k in ctx.chains:
                upstream, with_input = (grad, weights[k], lines[k]), ctx.needs_input_grad[2 + slot]
                input_grads[slot], inner = ctx.chains[k].backward(
                    traces[k], upstream, input_grads[slot], with_input, with_weights
                )
                weight_grads += inner
            if steps and steps[-1].affine:
                weight_grads += [grads[k].clone() for grads in affine_grads]
        return None, gate_grad, *input_grads, *weight_grads
