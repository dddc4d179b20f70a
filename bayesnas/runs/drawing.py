"""A picture of an architecture's cells."""

from collections import defaultdict
from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import PathPatch
from matplotlib.path import Path

from bayesnas.models.architecture import Architecture
from bayesnas.models.links import Cells, Link
from bayesnas.models.spaces.tree import TREE


def draw_cells(architecture: Architecture) -> Figure:
    if architecture.space == "tree":
        return _draw_trees(architecture.cells)
    count, darts = len(architecture.cells), architecture.space == "darts"
    figure = Figure(figsize=(10, 3.75 * count), dpi=90)
    figure.subplots_adjust(0.01, 0.01, 0.99, 1 - 0.08 / count, hspace=0.12)
    for index, (kind, links) in enumerate(architecture.cells.items()):
        axes = figure.add_subplot(count, 1, index + 1)
        output = "joins the blue nodes" if darts else "is the last node"
        axes.set_title(f"{kind}: {len(links)} operations; the output {output}")
        _draw_cell(axes, links, inputs=2 if darts else 1)
    return figure


def _draw_trees(cells: Cells) -> Figure:
    """A column for each block and a row for each edge, indented by its depth in the tree."""
    figure = Figure(figsize=(10, 4.5), dpi=90, layout="constrained")
    axes, depths = figure.add_subplot(), {0: 0}
    for link in TREE:
        depths[link.target] = depths[link.source] + 1
    kept = [{link.target for link in links} for links in cells.values()]
    shades = [[depths[edge.target] * (edge.target in block) for block in kept] for edge in TREE]
    colours = ListedColormap(["white", "#1f4e79", "#5b9bd5", "#b4d3ef"])
    edges = [number + 0.5 for number in range(len(kept) + 1)]
    axes.pcolormesh(edges, range(len(TREE) + 1), shades, cmap=colours, vmin=0, vmax=3, ec="#ddd")
    labels = [("  " * (depths[edge.target] - 1) + edge.operation).ljust(16) for edge in TREE]
    axes.set_yticks([row + 0.5 for row in range(len(TREE))], labels, family="monospace", size=8)
    axes.set(xlabel="block", title="the edges that each block keeps", ylim=(len(TREE), 0))
    return figure


def _draw_cell(axes: Axes, links: Sequence[Link], inputs: int) -> None:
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
        size = 10 if len(names) < 3 else 9 if len(names) < 5 else 7
        axes.text(
            (source + target) / 2, height, label, ha="center", va="center", size=size, bbox=box
        )
    last = links[-1].target
    for node in range(last + 1):
        box = {"boxstyle": "round,pad=0.4", "facecolor": "#cde8c9" if node < inputs else "#c6dcf5"}
        name = f"{node}: cell k-{inputs - node}" if node < inputs else str(node)
        axes.text(node, 0, name, ha="center", va="center", size=11, bbox=box)
    axes.set(xlim=(-0.5, last + 0.4), ylim=(-reach - 0.6, reach + 0.6))
    axes.axis("off")


def _short(operation: str) -> str:
    """`sep_conv_3x3` is `sep3`, and `nor_conv_1x1` is `conv1`."""
    operation = operation.removeprefix("nor_")
    return operation.partition("_")[0] + (operation[-1] if operation[-1].isdigit() else "")
