"""Rewrite a captured graph into the forms that the rules expect."""

import operator
from functools import partial
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from bayesnas.curvature.horizon import nothing_to_limit
from bayesnas.curvature.rules import RULES, operator_name
from bayesnas.curvature.rules.recurrent import measured_pass
from bayesnas.graph.recurrent import split_recurrent

aten = torch.ops.aten

# Activations may be laid out otherwise than when captured, and then a view can fail.
_RESHAPES: dict[Any, Any] = {
    aten.view.default: aten.reshape.default,
    aten._unsafe_view.default: aten.reshape.default,
    aten.view_as.default: aten.reshape_as.default,
}


def canonical(program: ExportedProgram, horizon: int | None = None) -> ExportedProgram:
    """The program with nothing done in place, recurrent layers split into passes, all arguments
    given, and no half precision.
    """
    if not all(_make_functional(node) for node in _calls(program) if _mutates(node)):
        # Right for any aliasing, but it takes longer than the capture did.
        program = program.run_decompositions({})
    if not split_recurrent(program.graph, partial(measured_pass, horizon)) and horizon is not None:
        raise nothing_to_limit()
    for node in _calls(program):
        node.target = _RESHAPES.get(node.target, node.target)
        if node.target is aten._native_batch_norm_legit_no_training.default:
            _restore_batch_norm(node)
        if hasattr(node.target, "_schema"):
            _spell_out_arguments(node)
    return program


def _calls(program: ExportedProgram) -> list[Node]:
    return [node for node in program.graph.nodes if node.op == "call_function"]


def _schema(node: Node) -> Any:
    return getattr(node.target, "_schema", None)


def _mutates(node: Node) -> bool:
    return _schema(node) is not None and _schema(node).is_mutable


def _is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return _is_view(node.all_input_nodes[0])
    schema = _schema(node)
    return bool(schema and not schema.is_mutable and any(out.alias_info for out in schema.returns))


def _make_functional(node: Node) -> bool:
    """Turn `relu_` into `relu`, unless another node could see the write through a view."""
    name = operator_name(node).removesuffix("_")
    target = base = node.all_input_nodes[0]
    if name not in RULES or any(_is_view(user) for user in target.users):
        return False
    while _is_view(base):
        base = base.all_input_nodes[0]
        if len(base.users) > 1:
            return False
    functional = getattr(getattr(aten, name), _schema(node).overload_name or "default", None)
    if functional is None or functional is node.target:
        return False
    node.target = functional
    target.replace_all_uses_with(node, lambda user: user > node)
    return True


def _restore_batch_norm(node: Node) -> None:
    node.target = aten.batch_norm.default
    node.args = (*node.args[:5], False, *node.args[5:], True)
    node.meta["val"] = node.meta["val"][0]
    for item in list(node.users):
        item.replace_all_uses_with(node)


def _spell_out_arguments(node: Node) -> None:
    def widened(value: Any) -> Any:
        return torch.float32 if value is torch.float16 or value is torch.bfloat16 else value

    kwargs = {name: widened(value) for name, value in node.kwargs.items()}
    missing = [entry for entry in _schema(node).arguments[len(node.args) :] if not entry.kwarg_only]
    defaults = [kwargs.pop(entry.name, entry.default_value) for entry in missing]
    node.args, node.kwargs = (*map(widened, node.args), *defaults), kwargs
