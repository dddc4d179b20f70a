"""Find the tensors that a factor on a node, such as a branch's gate, can be folded into."""

from typing import Any

from torch.fx import Node

from bayesnas.graph.nodes import RESHAPES, argument, arguments, is_private_state, op_name

_COMMUTE_WITH_SCALING = RESHAPES | {"permute", "transpose", "contiguous", "clone", "slice", "roll"}
_NORMS = {"batch_norm", "instance_norm", "layer_norm", "group_norm"}


def linear_in(node: Any) -> list[str]:
    """Tensors that scale `node`, and nothing else, when all are scaled. Empty if there are none."""
    if not isinstance(node, Node) or len(node.users) > 1:
        return []
    if is_private_state(node):
        return [str(node.target)]
    name, args = op_name(node), arguments(node)
    if name in _COMMUTE_WITH_SCALING:
        return linear_in(args[0])
    if name == "mul" and args[0] is not args[1]:
        return linear_in(args[1]) or linear_in(args[0])
    if name == "add" and len(node.all_input_nodes) == 2:
        first, second = map(linear_in, args)
        return first + second if first and second else []
    if name == "addmm":
        bias, _, weight = args
    elif name == "linear" or name.startswith("conv") or name in _NORMS:
        weight, bias = argument(node, "weight"), argument(node, "bias")
    else:
        return []
    if not is_private_state(weight) or not (bias is None or is_private_state(bias)):
        return []
    # A repair may have given the layer a bias since it was recorded.
    return [str(weight.target), str(bias.target if bias else weight.target[:-6] + "bias")]
