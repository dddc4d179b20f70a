"""Time a network, and each of its operators."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor, fx, nn
from torch.fx import Node

from bayesnas.graph.clock import clock_of
from bayesnas.graph.nodes import op_name
from bayesnas.graph.record import record
from bayesnas.graph.recurrent import prunable_pass, split_recurrent
from bayesnas.modules import evaluating
from bayesnas.task import Batch

LEAST_ROUNDS = 4
LEAST_SECONDS = 0.2
LEAD, OPERATOR_LEAD = 1.5, 3e-4  # a GPU's host gets so many times its usual time, or these seconds


@torch.no_grad()
def milliseconds(models: Sequence[nn.Module], inputs: Tensor | Batch) -> list[float]:
    """Each model's best time for a batch. They take turns, so a busy machine slows them alike.

    On a GPU it is the time of the kernels, as in a CUDA graph, without that of launching them.
    """
    batch = Batch.of(inputs)
    device = batch.inputs()[0].device
    with evaluating(nn.ModuleList(models)):
        lead = 0 if device.type == "cpu" else max(_issuing_seconds(x, batch) for x in models)
        now = clock_of(device, LEAD * lead)
        best, rounds, began = [float("inf")] * len(models), 0, time.perf_counter()
        while rounds < LEAST_ROUNDS or time.perf_counter() - began < LEAST_SECONDS:
            for index, model in enumerate(models):
                start = now()
                batch.run(model)
                best[index] = min(best[index], 1000 * (now() - start))
            rounds += 1
    return best


def operator_picoseconds(model: nn.Module, graph: fx.Graph, batch: Batch) -> dict[Node, int]:
    """The best time on `batch` of each node of `graph`, which was recorded on another batch."""
    best: dict[tuple[str, str, int], float] = {}
    now = clock_of(batch.inputs()[0].device, OPERATOR_LEAD)
    with evaluating(model):
        for _ in range(LEAST_ROUNDS):
            own = batch.cloned()
            timed = record(model, partial(own.run, model), own.inputs(), now).graph
            split_recurrent(timed, prunable_pass)
            for key, node in _keyed(timed):
                best[key] = min(best.get(key, float("inf")), node.meta.get("seconds", 0.0))
    return {node: round(best.get(key, 0) * 1e12) for key, node in _keyed(graph)}


def _keyed(graph: fx.Graph) -> Iterator[tuple[tuple[str, str, int], Node]]:
    seen: Counter[tuple[str, str]] = Counter()
    for node in graph.nodes:
        if name := op_name(node):
            seen[place := (node.meta["module"], name)] += 1
            yield (*place, seen[place]), node


def _issuing_seconds(model: nn.Module, batch: Batch) -> float:
    batch.run(model)  # the first call loads the kernels
    start = time.perf_counter()
    batch.run(model)
    return time.perf_counter() - start
