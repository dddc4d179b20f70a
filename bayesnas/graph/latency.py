"""Time a network, and each of its operators."""

import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx import Node

from bayesnas.graph.capture import evaluating
from bayesnas.graph.nodes import Observer

LEAST_ROUNDS = 4
LEAST_SECONDS = 0.2


@torch.no_grad()
def milliseconds(models: Sequence[nn.Module], inputs: Tensor) -> list[float]:
    """Each model's best time for a batch. They take turns, so a busy machine slows them alike."""
    best, rounds, began = [float("inf")] * len(models), 0, time.perf_counter()
    with evaluating(nn.ModuleList(models)):
        while rounds < LEAST_ROUNDS or time.perf_counter() - began < LEAST_SECONDS:
            for index, model in enumerate(models):
                start = _now(inputs)
                model(inputs)
                best[index] = min(best[index], 1000 * (_now(inputs) - start))
            rounds += 1
    return best


@torch.no_grad()
def operator_picoseconds(network: nn.Module, graph: fx.Graph, inputs: Tensor) -> dict[Node, int]:
    """The best time of each of `graph`'s nodes, run on `network`'s tensors."""
    best: dict[Node, float] = {}
    start = 0.0

    def visit(node: Node, *_: Any) -> None:
        nonlocal start
        best[node] = min(best.get(node, float("inf")), _now(inputs) - start)
        start = _now(inputs)

    with evaluating(network):
        for _ in range(LEAST_ROUNDS):
            start = _now(inputs)
            Observer(network, graph, visit).run(inputs.clone())
    return {node: round(seconds * 1e12) for node, seconds in best.items()}


def _now(inputs: Tensor) -> float:
    if inputs.is_cuda:
        torch.cuda.synchronize(inputs.device)
    return time.perf_counter()
