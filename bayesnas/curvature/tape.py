"""A recorded run that can be played again, one operator at a time."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node, map_arg
from torch.fx.node import map_aggregate
from torch.utils._pytree import tree_leaves

from bayesnas.curvature.horizon import nothing_to_limit
from bayesnas.curvature.rewrites import make_differentiable
from bayesnas.curvature.rules import rule_for
from bayesnas.errors import UserError
from bayesnas.graph.nodes import arguments
from bayesnas.graph.record import record
from bayesnas.graph.recurrent import split_recurrent
from bayesnas.kernels.substitutes import safely
from bayesnas.operators.curvature.base import Call, Rule
from bayesnas.operators.curvature.recurrent import measured_pass
from bayesnas.operators.following import operator_in_layer, sample_axes
from bayesnas.task import Batch, Task

Step = Callable[[Node, Rule, Call], Any]
_HALF = (torch.float16, torch.bfloat16)


class Tape:
    """The predictions of `model` for batches of the shapes of `example`, in float32 at least.

    leaves: a stand-in for each of `parameters`, which alone require gradients.
    names: the name in `leaves` of each node that holds one.
    axes: the sample axis of every node that depends on the inputs, or None where it is unknown.
    reusable: False if the model looked at values, so that it holds for `example` alone.
    """

    def __init__(
        self,
        model: nn.Module,
        task: Task,
        example: Batch,
        parameters: Mapping[str, Tensor],
        horizon: int | None = None,
    ) -> None:
        self._task, self.samples = task, example.samples
        call = task.for_inference(example.cloned())
        with task.steady(model):
            recording = record(model, lambda: task.pick(call.run(model), call), call.inputs())
        if not split_recurrent(recording.graph, partial(measured_pass, horizon)) and horizon:
            raise nothing_to_limit()
        make_differentiable(recording.graph)
        self.reusable = not recording.depends_on_values
        self.leaves = {name: _widened(value).requires_grad_() for name, value in parameters.items()}
        name_of = {id(value): name for name, value in parameters.items()}
        held = recording.tensors.items()
        self.names = {node: name_of[id(tensor)] for node, tensor in held if id(tensor) in name_of}
        self._constants = {
            node: self.leaves[self.names[node]] if node in self.names else _widened(tensor)
            for node, tensor in held
            if node.users
        }
        self._inputs, (self._output,) = recording.inputs, recording.outputs
        self._schedule(list(recording.graph.nodes))
        self.axes = sample_axes(self._inputs, self.calls, self.samples)

    def _schedule(self, nodes: list[Node]) -> None:
        """Keep the calls that the output needs, and note the values that each is last to read."""
        needed = {self._output}
        self._last_reads: dict[Node, list[Node]] = {}
        for node in reversed(nodes):
            if node in needed and node.op == "call_function":
                self._last_reads[node] = [arg for arg in node.all_input_nodes if arg not in needed]
                needed.update(node.all_input_nodes)
                given = arguments(node), node.kwargs
                node.args, node.kwargs = map_aggregate(given, _without_half)
        self.calls = {node: rule_for(node) for node in reversed(self._last_reads)}

    @property
    def values(self) -> int:
        """How many activations a batch has, its inputs included."""
        results = tree_leaves([node.meta.get("val") for node in self.axes])
        return sum(result.numel() for result in results if isinstance(result, Tensor))

    @property
    def keeps_samples_in_rows(self) -> bool:
        return self.axes.get(self._output) == (0, 1, self.samples)

    def run(self, batch: Batch, step: Step | None = None, *, squaring: bool = False) -> Tensor:
        """The predictions. `step` computes each operator that has a rule, if it is given.

        Unless Jacobians are to be squared, autograd alone serves what is computed from weights.
        """
        inputs = map(_widened, self._task.for_inference(batch).inputs())
        values = self._constants | dict(zip(self._inputs, inputs, strict=True))
        for node, rule in self.calls.items():
            args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
            call = Call(node.target, args, dict(kwargs))  # type: ignore[arg-type]
            values[node] = step(node, rule, call) if step and rule else evaluate(rule, call)
            if rule is None and (squaring or node in self.axes) and _requires_grad(values[node]):
                raise UserError(
                    f"There is no curvature rule for {operator_in_layer(node)}: write that layer "
                    f"with the operators in bayesnas.curvature.rules.RULES, or measure only the "
                    f"parameters that come after it."
                )
            for source in self._last_reads[node]:
                del values[source]
        return values[self._output]


def evaluate(rule: Rule | None, call: Call) -> Any:
    return rule.run(call) if rule and rule.run else safely(call.operator, call.args, call.kwargs)


def _widened(value: Tensor) -> Tensor:
    """Squared activations overflow half precision, and small curvatures vanish in it."""
    return value.detach().float() if value.dtype in _HALF else value.detach()


def _without_half(argument: Any) -> Any:
    return torch.float32 if isinstance(argument, torch.dtype) and argument in _HALF else argument


def _requires_grad(result: Any) -> bool:
    results = result if isinstance(result, list | tuple) else [result]
    return any(isinstance(value, Tensor) and value.requires_grad for value in results)
