"""Make a graph captured in one mode follow `train()` and `eval()` again."""

import operator

import torch
from torch import Tensor, fx
from torch.fx import Node

from bayesnas.graph.nodes import (
    DROPOUTS,
    arguments,
    call_before,
    mutates,
    op_name,
    read_before,
)


def drop_path(x: Tensor, survival: float, per_sample: bool, training: bool) -> Tensor:
    if not training:
        return x
    mask = x.new_empty((x.shape[0] if per_sample else 1,) + (1,) * (x.dim() - 1))
    return x * mask.bernoulli_(survival).div_(survival)


def follow_mode(graph: fx.Graph, captured_training: bool) -> None:
    """Replace each frozen training flag by the module's own."""
    training = read_before(next(n for n in graph.nodes if n.op != "placeholder"), "training")
    for node in graph.nodes:
        name, args = op_name(node), arguments(node)
        if name in ("batch_norm", "instance_norm") and args[3] is not None:
            # In an eval capture only the calling module tells a live norm from a frozen one.
            if args[5] if captured_training else node.meta["in_norm_module"]:
                node.update_arg(5, training)
        elif name.rstrip("_") in DROPOUTS and args[2] == captured_training:
            node.update_arg(2, training)
        elif name == "scaled_dot_product_attention" and args[4] and captured_training:
            node.update_arg(4, call_before(node, operator.mul, args[4], training))
        elif name == "mul":
            _restore_drop_path(node, training)
        elif name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
            node.update_arg(6, training)


def ignores_mode(graph: fx.Graph) -> bool:
    """Whether the graph would draw random numbers or update a buffer in eval mode too."""
    for node in graph.nodes:
        follows = op_name(node) == "scaled_dot_product_attention" or any(
            source.target == "training" for source in node.all_input_nodes
        )
        random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        if (random and not follows) or (mutates(node) and node.args[0].op == "get_attr"):
            return True
    return False


def _restore_drop_path(node: Node, training: Node) -> None:
    """Match `x * empty(batch, 1, ...).bernoulli_(p).div_(p)`, as timm and torchvision write it."""
    x, scaled = arguments(node)
    if op_name(scaled) != "div_" or op_name(scaled.args[0]) != "bernoulli_":
        return
    draw = scaled.args[0]
    empty, survival = draw.args[:2]
    if op_name(empty) not in ("empty", "new_empty") or scaled.args[1] != survival:
        return
    batch, *others = empty.args[-1]
    if any(size != 1 for size in others) or any(len(n.users) > 1 for n in (scaled, draw, empty)):
        return
    node.target, node.args = drop_path, (x, survival, isinstance(batch, Node), training)
    for unused in scaled, draw, empty:
        node.graph.erase_node(unused)
