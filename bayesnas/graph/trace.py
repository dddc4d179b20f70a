"""Turn a model into an editable graph that still trains, at any batch size, on any device."""

import copy
import warnings
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.fx import Node
from torch.nn.modules.batchnorm import _NormBase
from torch.utils import _pytree as pytree

from bayesnas.errors import UserError
from bayesnas.graph.capture import capture
from bayesnas.graph.compare import TOLERANCE, mismatch
from bayesnas.graph.cost import counting_macs
from bayesnas.graph.inplace import remove_mutation
from bayesnas.graph.modes import follow_mode, ignores_mode
from bayesnas.graph.network import Network
from bayesnas.graph.nodes import Observer, arguments, call_before, mutates, op_name
from bayesnas.graph.recurrent import prunable_pass, split_recurrent
from bayesnas.graph.samples import find_sample_layouts

aten = torch.ops.aten


@dataclass
class Trace:
    graph: fx.Graph
    state: dict[str, Tensor]
    subgraphs: dict[str, nn.Module]

    def network(self) -> Network:
        return Network(self.graph, self.state, self.subgraphs)


def trace(model: nn.Module, example: Tensor) -> Trace:
    """Trace a copy of `model`. Every node knows its shape, its MACs and its sample layout."""
    model = copy.deepcopy(model)
    for module in model.modules():
        # A cumulative average reads a counter's value, which export cannot follow.
        if isinstance(module, _NormBase) and module.momentum is None:
            module.momentum = 0.1
    traced = _trace_training(model, example)
    if traced is None:
        traced = _convert(model, capture(model, example, any_batch=True), training=False)
        warnings.warn(
            f"{type(model).__name__} does more in training than batch norm, dropout and "
            "drop-path (an auxiliary head, say). The compressed network trains with batch norm "
            "and dropout alone.",
            stacklevel=3,
        )
    _measure(traced, example)
    return traced


def _trace_training(model: nn.Module, example: Tensor) -> Trace | None:
    """The training graph, if switching its flags off gives the model's eval behaviour."""
    with suppress(UserError):
        program = capture(model, example, any_batch=True, training=True)
        traced = _convert(model, program, training=True)
        if not ignores_mode(traced.graph) and (
            mismatch(traced.network(), model, example) <= TOLERANCE
        ):
            return traced
    return None


def _convert(model: nn.Module, program: ExportedProgram, training: bool) -> Trace:
    traced = _read_state_by_name(program)
    graph = traced.graph
    modules = dict(model.named_modules(remove_duplicate=False))
    for node in graph.nodes:
        path, _ = [("", ""), *node.meta.get("nn_module_stack", {}).values()][-1]
        node.meta |= {"module": path, "in_norm_module": isinstance(modules.get(path), _NormBase)}
        if op_name(node):
            _normalise(node)
    follow_mode(graph, training)
    split_recurrent(graph, prunable_pass)
    _follow_device(graph)
    remove_mutation(graph)
    for node in reversed(graph.nodes):
        counts_batches = mutates(node) and str(node.args[0].target).endswith("batches_tracked")
        needed = node.users or node.op in ("placeholder", "output") or mutates(node)
        if not needed or (counts_batches and not node.users):
            graph.erase_node(node)
    used = {node.target for node in graph.nodes if node.op == "get_attr"}
    traced.state = {name: tensor for name, tensor in traced.state.items() if name in used}
    return traced


def _read_state_by_name(program: ExportedProgram) -> Trace:
    """Export passes tensors as inputs. Read them from the module instead, tied ones once."""
    traced = Trace(fx.Graph(), {}, {})
    tensors: dict[str, Any] = {**program.state_dict, **program.constants}
    names = {spec.arg.name: spec.target for spec in program.graph_signature.input_specs}
    copies: dict[Node, Node] = {}
    readers: dict[int, Node] = {}
    for node in program.graph.nodes:
        if node.op == "placeholder" and not names[node.name]:
            copies[node] = traced.graph.placeholder("inputs")
            copies[node].meta["val"] = node.meta["val"]
    for node in program.graph.nodes:
        if name := names.get(node.name):
            if id(tensors[name]) not in readers:
                traced.state[name] = tensors[name]
                readers[id(tensors[name])] = traced.graph.create_node("get_attr", name)
                readers[id(tensors[name])].meta["val"] = node.meta["val"]
            copies[node] = readers[id(tensors[name])]
        elif node.op == "output":
            leaves: Any = fx.map_arg(node.args[0], copies.__getitem__)
            traced.graph.output(pytree.tree_unflatten(leaves, program.call_spec.out_spec))
        elif node.op != "placeholder":
            copies[node] = traced.graph.node_copy(node, copies.__getitem__)
            if node.op == "get_attr":
                traced.subgraphs[node.target] = program.graph_module.get_submodule(node.target)
    return traced


def _normalise(node: Any) -> None:
    """Spell out default arguments, and avoid forms that depend on strides or on widths."""
    given = dict(node.kwargs)
    omitted = [a for a in node.target._schema.arguments[len(node.args) :] if not a.kwarg_only]
    node.args += tuple(given.pop(a.name, a.default_value) for a in omitted)
    node.kwargs = given
    if op_name(node) in ("view", "_unsafe_view") and isinstance(node.args[1], list):
        node.target = aten.reshape.default
    elif op_name(node) == "squeeze":
        # An axis that is cut down to one channel must not vanish.
        sizes = node.args[0].meta["val"].shape
        axes = pytree.tree_leaves(node.args[1:]) or range(len(sizes))
        ones = [axis for axis in axes if isinstance(sizes[axis], int) and sizes[axis] == 1]
        node.target, node.args = aten.squeeze.dims, (node.args[0], ones)


def _follow_device(graph: fx.Graph) -> None:
    """Tensors that the forward pass creates go to the input's device, not the example's."""
    inputs = next(iter(graph.nodes))
    device = call_before(inputs.next, getattr, inputs, "device")
    for node in graph.nodes:
        node.args, node.kwargs = fx.node.map_aggregate(
            (arguments(node), node.kwargs), lambda a: device if isinstance(a, torch.device) else a
        )


def _measure(traced: Trace, example: Tensor) -> None:
    def shape_of(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [shape_of(item) for item in value]
        return tuple(value.shape) if isinstance(value, Tensor) else None

    def record(node: Node, _: Any, result: Any) -> None:
        node.meta |= {"shape": shape_of(result), "macs": counter.macs}
        counter.macs = 0

    with counting_macs() as counter:
        Observer(traced.network().eval(), traced.graph, record).run(example[:1].clone())
    find_sample_layouts(traced.graph)
    for node in traced.graph.nodes:
        node.meta.pop("val", None)
