"""The layers of a model that get Kronecker factors."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress

import torch
from torch import Tensor, nn
from torch.fx import Node

from bayesnas.graph.nodes import arguments, is_state, shape
from bayesnas.graph.record import record
from bayesnas.graph.recurrent import prunable_pass, split_recurrent
from bayesnas.operators.channels.flow import Flow, Layer, NoRule
from bayesnas.operators.table import Declined, operator_of
from bayesnas.task import Batch, Task

MOST_ZEROS = 1e-3  # the factors would count on pruned weights to make up for the others


def dense_layers(model: nn.Module, task: Task, example: Batch) -> dict[str, Layer]:
    """By the name of their weight, which is a parameter that is used in one way only."""
    call, weights = task.for_inference(example.cloned()), dict(model.named_parameters())
    graph = record(model, lambda: call.run(model), call.inputs()).graph
    split_recurrent(graph, prunable_pass)
    flow, calls = Flow(), defaultdict(list)
    for node in graph.nodes:
        flow.axes[node], entry = flow.fresh(shape(node)), operator_of(node)
        if entry.multiplies and not isinstance(entry.channels, Declined):
            with suppress(NoRule):
                entry.channels(flow, node)
    for layer in flow.layers:
        if is_state(layer.weight) and layer.weight.target in weights:
            calls[str(layer.weight.target)].append(layer)
    return {
        name: layers[0]
        for name, layers in calls.items()
        if _readers(layers[0].weight) == {layer.node for layer in layers}
        and all(_use(layer) == _use(layers[0]) for layer in layers)
        and not _pruned(weights[name])
    }


def own_tensors(layer: Layer, weights: Mapping[str, Tensor]) -> list[str]:
    """The name of the weight, and of the bias if it is a parameter that goes with no other."""
    name, bias = str(layer.weight.target), layer.bias
    if bias is None or not is_state(bias) or bias.target not in weights:
        return [name]
    rows = len(weights[name].movedim(layer.weight_in_axis, 1))
    own = shape(bias) == (rows,) and _readers(bias) == _readers(layer.weight)
    return [name, str(bias.target)] if own else [name]


def _readers(tensor: Node) -> set[Node]:
    return {user for user in tensor.users if operator_of(user).reads_values}


def _use(layer: Layer) -> list[object]:
    options = [value for value in arguments(layer.node) if not isinstance(value, Node)]
    return [layer.node.target, layer.weight_in_axis, *options]


def _pruned(weight: Tensor) -> bool:
    return bool(torch.count_nonzero(weight) < (1 - MOST_ZEROS) * weight.numel())
