"""The forward and backward pass of `gated_sum` on a GPU, in a few launches for the whole node.

The separable branches end together: the last `Level` has every one's last step, and the level
before it the steps before those. The longest come first, so a level's outputs are the first of the
next level's inputs.
"""

from collections.abc import Sequence
from functools import reduce
from itertools import chain, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from bayesnas.kernels.branch import Branch, Step, check_shapes
from bayesnas.kernels.cuda.images import Images
from bayesnas.kernels.cuda.level import Level, Traces
from bayesnas.kernels.cuda.terms import Terms, open_gates


class _Route(NamedTuple):
    column: int  # among the gates
    slot: int  # among the inputs
    steps: tuple[Step, ...]
    depth: int  # in levels


class _Stage(NamedTuple):
    level: Level
    slots: list[int]  # of the inputs that enter here
    terms: Terms | None  # the norms of what the stage before gave


def node_sum(branches: Sequence[Branch], gates: Tensor | None) -> Tensor:
    """Each branch is separable, or has no convolution."""
    device = branches[0].input.device
    gates = open_gates(len(branches), device) if gates is None else gates.float().contiguous()
    shapes = [_output_shape(branch) for branch in branches]
    check_shapes(branches, shapes, gates)
    lowered = (
        torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None
    )
    dtypes = {lowered if lowered and b.convolves else b.input.dtype for b in branches}
    dtype = reduce(torch.promote_types, dtypes)

    inputs = {id(branch.input): branch.input for branch in branches}
    slots = {key: slot for slot, key in enumerate(inputs)}
    routes = [
        _Route(column, slots[id(b.input)], b.steps, len(b.steps) * b.convolves)
        for column, b in enumerate(branches)
    ]
    routes.sort(key=lambda route: -route.depth)
    images = [x.to(dtype).contiguous(memory_format=torch.channels_last) for x in inputs.values()]
    weights = [w for route in routes for step in route.steps for w in step.weights()]
    batch, channels, height, width = shapes[0]
    # A function mode would hear of every pointer that a launch reads.
    with torch._C.DisableTorchFunction(), torch.autocast(device.type, enabled=False):
        return _Node.apply(routes, (batch, height, width, channels), gates, *images, *weights)


def _output_shape(branch: Branch) -> tuple[int, ...]:
    batch, channels, height, width = branch.input.shape
    stride = branch.steps[0].depthwise.stride[0] if branch.convolves else 1  # type: ignore[union-attr]
    return batch, channels, -(-height // stride), -(-width // stride)


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, routes: list[_Route], size: tuple[int, ...], gates: Tensor, *tensors: Tensor
    ) -> Tensor:
        ctx.routes, ctx.stages, traces = routes, [], list[Traces]()
        for depth in range(routes[0].depth, 0, -1):
            stack, terms = traces[-1].mixed if traces else None, None
            going_on = [route for route in routes if route.depth > depth]
            starting = [route for route in routes if route.depth == depth]
            slots = list(dict.fromkeys(route.slot for route in starting))
            if going_on:
                norms = [route.steps[-depth - 1].norm for route in going_on]
                terms = Terms(Images(stack), norms, range(len(norms)))
            images = Images(stack, [tensors[slot] for slot in slots])
            sources = [
                *range(len(going_on)),
                *(len(going_on) + slots.index(r.slot) for r in starting),
            ]
            level = Level([r.steps[-depth] for r in going_on + starting], sources, images, size)
            traces.append(level.forward(images, terms.norms if terms else None))
            ctx.stages.append(_Stage(level, slots, terms))

        images = _last_images(routes, traces, tensors)
        norms = [route.steps[-1].norm if route.steps else None for route in routes]
        ctx.terms = Terms(images, norms, [route.column for route in routes])
        # The weights are saved only so that autograd notices if one is changed in place.
        ctx.save_for_backward(gates, *chain.from_iterable(traces), *tensors)
        return ctx.terms.sum(images, gates)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        with torch._C.DisableTorchFunction(), torch.autocast(grad.device.type, enabled=False):
            return None, None, *_backward(ctx, grad.contiguous(memory_format=torch.channels_last))


def _last_images(routes: Sequence[_Route], traces: Sequence[Traces], inputs: Any) -> Images:
    direct = [inputs[route.slot] for route in routes if not route.depth]
    return Images(traces[-1].mixed if traces else None, direct)


def _backward(ctx: Any, grad: Tensor) -> list[Tensor | None]:
    """Of the gates, the inputs and the weights."""
    routes, saved = ctx.routes, iter(ctx.saved_tensors)
    gates = next(saved)
    traces = [Traces(*islice(saved, len(Traces._fields))) for _ in ctx.stages]
    inputs = list(islice(saved, 1 + max(route.slot for route in routes)))
    input_grads: list[Any] = [None] * len(inputs)
    weights_too = any(ctx.needs_input_grad[3 + len(inputs) :])

    def add(slot: int, new: Tensor) -> None:
        input_grads[slot] = new if input_grads[slot] is None else input_grads[slot].add_(new)

    images = _last_images(routes, traces, inputs)
    last = ctx.terms.backward(images, grad, gates)
    weight_grads, grads = last.affine, last.images[: images.stacked]
    for index, (level, slots, terms) in reversed(list(enumerate(ctx.stages))):
        read = Images(traces[index - 1].mixed if index else None, [inputs[s] for s in slots])
        found, pairs = level.backward(
            read, terms and terms.norms, traces[index], grads, weights_too
        )
        for slot, new in zip(slots, found.others, strict=True):
            add(slot, new)
        for own, pair in zip(weight_grads, pairs, strict=False):
            own[:0] = pair
        if terms:
            open_ones = open_gates(read.stacked, grad.device)
            grads, _, affine = terms.backward(Images(read.stack), found.stack, open_ones)
            for own, pair in zip(weight_grads, affine, strict=False):
                own[:0] = pair
    direct = last.images[images.stacked :].movedim(4, 2).unbind()
    for route, new in zip(routes[images.stacked :], direct, strict=True):
        add(route.slot, new)
    gate_grad = last.gate_parts.sum_to_size(gates.shape) if ctx.needs_input_grad[2] else None
    return [gate_grad, *input_grads, *chain.from_iterable(weight_grads)]
