"""A picture of an architecture's cells."""

from collections import defaultdict
from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import PathPatch
from matplotlib.path import Path

from bayesnas.models.architecture import INPUTS, Architecture, Link


def draw_cells(architecture: Architecture) -> Figure:
    figure = Figure(figsize=(10, 7.5), dpi=90)
    figure.subplots_adjust(0.01, 0.01, 0.99, 0.96, hspace=0.12)
    for index, (kind, links) in enumerate(architecture.cells.items()):
        axes = figure.add_subplot(2, 1, index + 1)
        axes.set_title(f"{kind} cell: {len(links)} operations; the output joins the blue nodes")
        _draw_cell(axes, links)
    return figure


def _draw_cell(axes: Axes, links: Sequence[Link]) -> None:
    """Nodes lie on a line, and edges are arcs above and below it, labelled at the top."""
    edges = defaultdict(list)
    for link in links:
        edges[link.source, link.target].append(_short(link.operation))
    reach = 1.0
    for (source, target), names in edges.items():
        span = target - source
        height = (0.4 + span) * (-1 if source % 2 else 1)
        reach = max(reach, abs(height))
        corners = [(source, 0), (source, height * 4 / 3), (target, height * 4 / 3), (target, 0)]
        arc = Path(corners, [Path.MOVETO, *[Path.CURVE4] * 3])
        axes.add_patch(PathPatch(arc, fill=False, color="#667", linewidth=0.6 + 0.3 * len(names)))
        label = "\n".join(" ".join(names[i : i + 4]) for i in range(0, len(names), 4))
        box = {"boxstyle": "round,pad=0.15", "facecolor": "white", "edgecolor": "none"}
        size = 10 if len(names) < 3 else 7
        axes.text(
            (source + target) / 2, height, label, ha="center", va="center", size=size, bbox=box
        )
    last = links[-1].target
    for node in range(last + 1):
        box = {"boxstyle": "round,pad=0.4", "facecolor": "#cde8c9" if node < INPUTS else "#c6dcf5"}
        name = f"{node}: cell k-{INPUTS - node}" if node < INPUTS else str(node)
        axes.text(node, 0, name, ha="center", va="center", size=11, bbox=box)
    axes.set(xlim=(-0.5, last + 0.4), ylim=(-reach - 0.6, reach + 0.6))
    axes.axis("off")


def _short(operation: str) -> str:
    """`sep_conv_3x3` is `sep3`."""
    return operation.partition("_")[0] + (operation[-1] if operation[-1].isdigit() else "")
