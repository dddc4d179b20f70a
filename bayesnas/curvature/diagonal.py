"""The `diagonal` estimator: carry only the Hessian's diagonal `h` backwards, by `(J * J)^T h`.

Autograd does the walk, with each operator's backward step replaced by its rule.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from bayesnas.curvature.stream import Estimator, Totals
from bayesnas.curvature.tape import Tape, evaluate
from bayesnas.graph.nodes import op_name
from bayesnas.operators.curvature.base import Call, Rule
from bayesnas.task import Batch


class DiagonalWalk:
    separates_samples = True

    def __init__(self, tape: Tape, estimator: Estimator) -> None:
        self.tape = tape
        self._estimator = estimator
        self._fused_relus = {node for node in tape.calls if self._users_apply_mask(node)}

    def add(self, batch: Batch, totals: Totals) -> None:
        outputs = self.tape.run(batch, self._step, squaring=True)
        leaves = self.tape.leaves
        for curvatures in self._estimator.backward_passes(outputs, batch, list(leaves.values())):
            for name, curvature in zip(leaves, curvatures, strict=True):
                if curvature is not None:
                    totals[name] += curvature

    def _users_apply_mask(self, node: Node) -> bool:
        calls = self.tape.calls
        return op_name(node) == "relu" and all(
            (rule := calls.get(user)) and rule.takes_mask and node not in user.args[1:]
            for user in node.users
        )

    def _step(self, node: Node, rule: Rule, call: Call) -> Any:
        if node in self._fused_relus:
            return _UnmaskedRelu.apply(call.args[0])
        if rule.squared is None:
            return evaluate(rule, call)
        if rule.takes_mask and node.args[0] in self._fused_relus:
            call = replace(call, masked=True)
        return _Squared.apply(rule, call, *call.args)


class _Squared(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rule: Rule, call: Call, *args: Any) -> Tensor:
        ctx.rule, ctx.call = rule, rule.remember(call)
        # Autograd restricts what may be done with a view that was made in here.
        return evaluate(rule, call).detach()

    @staticmethod
    def backward(ctx: Any, h: Tensor) -> tuple[Tensor | None, ...]:
        call = ctx.call
        del ctx.call  # there is one pass, so the activations can go now
        return (
            None,
            None,
            *(
                ctx.rule.squared(call, h, index) if needed else None
                for index, needed in enumerate(ctx.needs_input_grad[2:])
            ),
        )


class _UnmaskedRelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor) -> Tensor:
        return inputs.relu()

    @staticmethod
    def backward(ctx: Any, h: Tensor) -> Tensor:
        return h
