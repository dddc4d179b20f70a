"""A budget of milliseconds, as a limit that the controller keeps, and the widths that run fast."""

import copy
from collections.abc import Callable
from math import prod

from torch import Tensor, nn

from bayesnas.bayes.budget import Limit, resolve
from bayesnas.compress.settings import USUAL_MULTIPLE, CompressSettings
from bayesnas.engine.hardware import Hardware
from bayesnas.engine.latency import Latency
from bayesnas.engine.workload import Workload
from bayesnas.graph.nodes import op_name, shape
from bayesnas.surgery.cost_model import Cost, work_cost
from bayesnas.surgery.prunable import Prunable
from bayesnas.task import Batch

# In onnxruntime, writing a layer's output and passing it through the operators that follow takes
# about as long as this many MACs.
MACS_PER_OUTPUT = {None: 16, "int8": 64}

Finish = Callable[[nn.Module], nn.Module]
"""From a cut model to the network that the user gets, where the two differ."""


def timed_batch(work: Workload, settings: CompressSettings) -> Batch:
    return work.task.for_inference(work.example.repeated(settings.latency_batch))


def latency_limit(
    network: Prunable,
    work: Workload,
    budget: float,
    settings: CompressSettings,
    hardware: Hardware,
    finish: Finish | None = None,
) -> Limit:
    batch = timed_batch(work, settings)
    if settings.onnx:
        batch, cost = batch.map(lambda x: x.cpu().contiguous()), _runtime_work(network, settings)
    else:
        with hardware.autocast():
            cost = network.time_cost(batch)

    def deployed(model: nn.Module) -> nn.Module:
        model = finish(model) if finish else model
        if not settings.onnx:
            return model
        from bayesnas.deploy.speed import as_deployed

        return as_deployed(model, batch, settings.quantize)

    def build(keep: Tensor) -> nn.Module:
        smaller = copy.copy(network)
        if not keep.equal(network.keep):
            smaller.cut(keep)
        return deployed(smaller.model)

    latency = Latency(
        lambda keep: cost(keep | network.locked),
        lambda: network.keep,
        build,
        dense=deployed(work.model),
        least=network.legalise(~network.keep, -cost.marginal(network.keep)),
        inputs=batch,
        hardware=hardware,
        sparing_for=budget if settings.onnx else None,
    )

    def prices(keep: Tensor) -> Tensor:
        return cost.marginal(keep) * ~network.locked

    # No slack: a width is worth more round than closer to the budget.
    target = resolve(budget, latency.dense)
    return Limit("latency", latency, prices, target, geometric=True, decimals=3)


def width_multiple(network: Prunable, settings: CompressSettings) -> int:
    if settings.multiple is not None or not settings.onnx:
        return settings.multiple or USUAL_MULTIPLE
    from bayesnas.deploy.speed import fastest_multiple

    nodes = network.coupling.graph.nodes
    convolved = sum(node.meta["macs"] for node in nodes if "conv" in op_name(node))
    convolutional = 2 * convolved > sum(node.meta["macs"] for node in nodes)
    return fastest_multiple(convolutional, settings.quantize, settings.latency_batch)


def _runtime_work(network: Prunable, settings: CompressSettings) -> Cost:
    """PyTorch's times would mislead: onnxruntime fuses norms and activations into layers."""
    work = {}
    for node in network.coupling.graph.nodes:
        if macs := node.meta["macs"]:
            outputs = prod(sides) if isinstance(sides := shape(node), tuple) else 0
            work[node] = macs + MACS_PER_OUTPUT[settings.quantize] * outputs
    return work_cost(network.coupling, work)
