"""Follow the samples of a batch from a graph's inputs through its operators."""

from collections.abc import Iterable

from torch import Tensor
from torch.fx import Node

from bayesnas.errors import UserError
from bayesnas.graph.nodes import op_name
from bayesnas.operators.samples import SampleAxis, SamplesMixed, aligned, shape_of
from bayesnas.operators.table import operator_of


def operator_in_layer(node: Node) -> str:
    name = f"operator {op_name(node)!r}"
    if not node.meta["module"]:
        return name
    return f"{name} in layer {node.meta['module']!r} ({node.meta['calls'][-1].kind})"


def mixes_samples(culprit: str) -> UserError:
    return UserError(
        f"The {culprit} mixes the samples of a batch in eval mode, so a sample has no curvature "
        f"of its own. Batch norm needs track_running_stats=True."
    )


def sample_axes(
    inputs: Iterable[Node], calls: Iterable[Node], samples: int, *, guessing: bool = False
) -> dict[Node, SampleAxis | None]:
    """For each node that depends on the inputs; None where it is not known.

    With `guessing`, samples may mix, and a lost trail goes on at a first axis of a fitting length.
    """
    axes = {node: _first_axis(node, samples) for node in inputs}
    # An input of another length, such as a table of positions, is the same for all samples.
    axes = {x: axis for x, axis in axes.items() if guessing or shape_of(x)[:1] == (samples,)}
    for node in calls:
        entry, sources = operator_of(node), [x for x in node.all_input_nodes if x in axes]
        if not sources or not entry.reads_values:
            continue
        known = {source: axis for source in sources if (axis := axes[source])}
        try:
            axis = entry.follow(node, known) if len(known) == len(sources) else None
        except SamplesMixed:
            # A mask's sum, say, has no curvature to mix.
            if not guessing and all(x.meta["val"].is_floating_point() for x in sources):
                raise mixes_samples(operator_in_layer(node)) from None
            axis = aligned(node, known)
        axes[node] = axis or (_first_axis(node, samples) if guessing else None)
    return axes


def _first_axis(node: Node, samples: int) -> SampleAxis | None:
    value = node.meta["val"]
    if samples < 2 or not isinstance(value[0] if isinstance(value, list) else value, Tensor):
        return None
    length = next(iter(shape_of(node)), 0)
    return SampleAxis(0, length // samples, samples) if length and length % samples == 0 else None
