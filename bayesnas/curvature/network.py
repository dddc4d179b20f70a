"""A captured model that can be run one operator at a time."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node, map_arg
from torch.utils._pytree import tree_leaves

from bayesnas.curvature.canonical import canonical
from bayesnas.curvature.rules import operator_name, rule_for
from bayesnas.curvature.rules.base import Call, Rule
from bayesnas.curvature.rules.samples import SampleAxis, SamplesMixed, aligned
from bayesnas.curvature.stream import check_outputs, mixes_samples
from bayesnas.errors import UserError
from bayesnas.graph.capture import capture
from bayesnas.graph.nodes import arguments
from bayesnas.graph.pools import guard_padded_pools

Step = Callable[[Node, Rule, Call], Any]

_READ_ONLY_SHAPES = {"new_zeros", "new_ones", "new_full", "zeros_like", "ones_like", "full_like"}


class Network:
    """`model` in eval mode, for inputs of the shape of `example`, in float32 at least.

    leaves: a stand-in for each of `parameters`, which alone require gradients.
    names: the name in `leaves` of each node that holds one.
    axes: the sample axis of every node that depends on the inputs, or None where it is unknown.
    """

    def __init__(
        self,
        model: nn.Module,
        example: Tensor,
        parameters: Mapping[str, Tensor],
        horizon: int | None = None,
    ) -> None:
        program = canonical(capture(model, example), horizon)
        if example.is_cuda:
            guard_padded_pools(program.graph)
        self.samples = len(example)
        self.leaves = {name: _widened(value).requires_grad_() for name, value in parameters.items()}
        self.names: dict[Node, str] = {}
        self._constants: dict[Node, Any] = {}

        nodes = {node.name: node for node in program.graph.nodes}
        stored = {**program.state_dict, **program.constants}
        # Tied weights have several names in the capture and one in `parameters`.
        name_of = {id(value): name for name, value in parameters.items()}
        for spec in program.graph_signature.input_specs:
            node = nodes[spec.arg.name]
            if spec.kind is InputKind.USER_INPUT:
                self._input = node
                continue
            assert spec.target is not None
            is_parameter = spec.kind is InputKind.PARAMETER
            if is_parameter and (name := name_of.get(id(model.get_parameter(spec.target)))):
                self.names[node] = name
                self._constants[node] = self.leaves[name]
            else:
                self._constants[node] = _widened(stored[spec.target])
        for node in program.graph.find_nodes(op="get_attr"):
            self._constants[node] = getattr(program.graph_module, str(node.target))

        # By position, because a rewritten node has lost the name that the signature knows.
        returned = arguments(program.graph.output_node())[0]
        specs = zip(returned, program.graph_signature.output_specs, strict=True)
        results = [node for node, spec in specs if spec.kind is OutputKind.USER_OUTPUT]
        output = results[0] if len(results) == 1 and isinstance(results[0], Node) else None
        check_outputs(output and output.meta["val"], self.samples)
        assert output is not None
        self._output = output
        self._schedule(list(nodes.values()))
        self.axes = self._follow_samples()

    def _schedule(self, nodes: list[Node]) -> None:
        """Keep the calls that the output needs, and note the values that each is last to read."""
        needed = {self._output}
        self._last_reads: dict[Node, list[Node]] = {}
        for node in reversed(nodes):
            if node in needed and node.op == "call_function":
                self._last_reads[node] = [arg for arg in node.all_input_nodes if arg not in needed]
                needed.update(node.all_input_nodes)
        self.calls = {node: rule_for(node) for node in reversed(self._last_reads)}

    def _follow_samples(self) -> dict[Node, SampleAxis | None]:
        start = SampleAxis(0, 1, self.samples) if self.samples > 1 else None
        axes = {self._input: start}
        for node, rule in self.calls.items():
            sources = [source for source in node.all_input_nodes if source in axes]
            if not sources or operator_name(node) in _READ_ONLY_SHAPES:
                continue
            known = {source: axis for source in sources if (axis := axes[source])}
            is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
            follow = rule.follow if rule else aligned if is_pointwise else None
            try:
                axes[node] = follow(node, known) if follow and len(known) == len(sources) else None
            except SamplesMixed:
                raise mixes_samples(_describe(node)) from None
        return axes

    @property
    def values(self) -> int:
        """How many activations a batch has, its inputs included."""
        results = tree_leaves([node.meta.get("val") for node in self.axes])
        return sum(result.numel() for result in results if isinstance(result, Tensor))

    @property
    def keeps_samples_in_rows(self) -> bool:
        return self.axes.get(self._output) == (0, 1, self.samples)

    def run(self, inputs: Tensor, step: Step | None = None) -> Tensor:
        """The outputs. `step` computes each operator that has a rule, if it is given."""
        values = {**self._constants, self._input: _widened(inputs)}
        for node, rule in self.calls.items():
            args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
            call = Call(node.target, args, dict(kwargs))  # type: ignore[arg-type]
            values[node] = step(node, rule, call) if step and rule else evaluate(rule, call)
            if rule is None and _requires_grad(values[node]):
                raise UserError(
                    f"There is no curvature rule for {_describe(node)}: write that layer with "
                    f"the operators in bayesnas.curvature.rules.RULES, or measure only the "
                    f"parameters that come after it."
                )
            for source in self._last_reads[node]:
                del values[source]
        return values[self._output]


def evaluate(rule: Rule | None, call: Call) -> Any:
    return rule.run(call) if rule and rule.run else call.operator(*call.args, **call.kwargs)


def _widened(value: Any) -> Any:
    """Squared activations overflow half precision, and small curvatures vanish in it."""
    if not isinstance(value, Tensor):
        return value
    is_half = value.dtype in (torch.float16, torch.bfloat16)
    return value.detach().float() if is_half else value.detach()


def _requires_grad(result: Any) -> bool:
    results = result if isinstance(result, list | tuple) else [result]
    return any(isinstance(value, Tensor) and value.requires_grad for value in results)


def _describe(node: Node) -> str:
    layers = list(node.meta.get("nn_module_stack", {}).values())
    path, kind = layers[-1] if layers else ("", "the model")
    layer = f"layer {path!r}" if path else "the top-level module"
    return f"operator {operator_name(node)!r} in {layer} ({kind.rpartition('.')[2]})"
