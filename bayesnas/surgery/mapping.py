"""Record a model in eval mode and in training: the map from which its coupling is read."""

from dataclasses import dataclass
from functools import partial

from torch import nn

from bayesnas.devices import forked_randomness
from bayesnas.errors import UserError, first_line
from bayesnas.graph.attributes import Attribute, Traced, tracing_attributes
from bayesnas.graph.nodes import is_state, sources_of
from bayesnas.graph.precision import full_precision
from bayesnas.graph.record import Recording, record
from bayesnas.graph.recurrent import prunable_pass, split_recurrent
from bayesnas.modules import copy_model, start_training
from bayesnas.operators.table import OPERATORS, operator_of
from bayesnas.surgery.macs import node_macs
from bayesnas.task import Batch, Task

TRAINING_SAMPLES = 2


@dataclass
class ModelMap:
    """`inference` has one sample, so its MACs are a sample's. `training` has what only training
    runs, such as an auxiliary head, and shows which axis the samples lie along.
    """

    model: nn.Module  # a copy that shares the weights
    inference: Recording
    training: Recording
    attributes: dict[Attribute, Traced]


def map_model(model: nn.Module, task: Task, example: Batch) -> ModelMap:
    model, device = copy_model(model, share_weights=True), example.inputs()[0].device
    with (
        tracing_attributes(model) as attributes,
        full_precision(device),
        forked_randomness(device),
    ):
        model.eval()
        inference = _recorded(model, task.for_inference(example.take([0])), "on one sample")
        start_training(model)
        batch = task.for_loss(example.repeated(TRAINING_SAMPLES))
        training = _recorded(model, batch, "in training mode")
    for node in inference.graph.nodes:
        node.meta["macs"] = node_macs(node) if operator_of(node).multiplies else 0
    for recording in inference, training:
        _drop_unused(recording)
    return ModelMap(model, inference, training, attributes)


def _recorded(model: nn.Module, batch: Batch, how: str) -> Recording:
    batch = batch.cloned()
    try:
        recording = record(model, partial(batch.run, model), batch.inputs())
    except Exception as error:  # the user's own code ran
        raise UserError(f"{type(model).__name__} fails {how}: {first_line(error)}") from error
    split_recurrent(recording.graph, prunable_pass)
    return recording


def _drop_unused(recording: Recording) -> None:
    """A logged mean should not keep channels whole. An unused layer still runs, so it stays."""
    graph, layers = recording.graph, {id(o) for o in OPERATORS.values() if o.multiplies}
    working = [n for n in graph.nodes if n.meta.get("macs") or id(operator_of(n)) in layers]
    needed = sources_of([graph.output_node(), *recording.state_updates, *working])
    for node in reversed(graph.nodes):
        if node not in needed and not is_state(node) and node.op != "placeholder":
            graph.erase_node(node)
