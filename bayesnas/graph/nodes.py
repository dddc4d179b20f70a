"""Read and edit the nodes of a graph of ATen operators."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, fx, nn
from torch._ops import OpOverload
from torch.fx import Node

CONVOLUTIONS = {"conv1d", "conv2d", "conv3d"}
TRANSPOSED_CONVOLUTIONS = {"conv_transpose1d", "conv_transpose2d", "conv_transpose3d"}
LAYERS = CONVOLUTIONS | TRANSPOSED_CONVOLUTIONS | {"linear"}
DROPOUTS = {"dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout"}
RESHAPES = {"reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "reshape_as", "view_as"}


def op_name(node: Any) -> str:
    """The operator's name without its overload, or "" for anything but an ATen call."""
    if isinstance(node, Node) and isinstance(node.target, OpOverload):
        return node.target._opname if node.target.namespace == "aten" else ""
    return ""


def arguments(node: Node) -> tuple[Any, ...]:
    """`node.args`, whose types each operator's schema guarantees."""
    return node.args


def shape(node: Node) -> Any:
    """The shape for a batch of one: a list of shapes for several tensors, None for no tensor."""
    return node.meta.get("shape")


def is_state(node: Any) -> bool:
    """Whether `node` reads a parameter or a buffer."""
    return isinstance(node, Node) and node.op == "get_attr" and shape(node) is not None


def is_private_state(node: Any) -> bool:
    """Whether `node` reads a tensor that can change without affecting a second operator."""
    return is_state(node) and len(node.users) == 1


def mutates(node: Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target._schema.is_mutable


def describe(node: Node) -> str:
    """The operator and the module that called it, for messages."""
    name = op_name(node) or getattr(node.target, "__name__", node.name)
    return f"{name} in {node.meta['module']}" if node.meta.get("module") else name


def call_before(node: Node, function: Callable[..., Any], *args: Any) -> Node:
    with node.graph.inserting_before(node):
        return node.graph.call_function(function, args)


def read_before(node: Node, attribute: str) -> Node:
    with node.graph.inserting_before(node):
        return node.graph.create_node("get_attr", attribute)


def replace(node: Node, replacement: Node) -> None:
    node.replace_all_uses_with(replacement)
    node.graph.erase_node(node)


def copy_graph(graph: fx.Graph) -> tuple[fx.Graph, Mapping[Node, Node]]:
    """A copy, and each node's counterpart in it."""
    copy = fx.Graph()
    counterparts: dict[Node, Node] = {}
    copy.output(copy.graph_copy(graph, counterparts))
    return copy, counterparts


class Observer(fx.Interpreter):
    """Runs a graph, showing `visit` each node with its arguments and its result."""

    def __init__(
        self,
        root: nn.Module,
        graph: fx.Graph,
        visit: Callable[[Node, tuple[Any, ...], Tensor], None],
    ) -> None:
        super().__init__(root, graph=graph)
        self.visit = visit

    def run_node(self, n: Node) -> Any:
        result = super().run_node(n)
        self.visit(n, self.fetch_args_kwargs_from_env(n)[0], result)
        return result
