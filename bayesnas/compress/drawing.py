"""A picture of each layer's width."""

from collections.abc import Mapping

from matplotlib.figure import Figure

MOST_LABELS = 60


def draw_widths(dense: Mapping[str, int], now: Mapping[str, int]) -> Figure:
    figure = Figure(figsize=(10, 4), dpi=90, layout="constrained")
    axes, places = figure.subplots(), range(len(dense))
    axes.bar(places, list(dense.values()), color="#d5d8dd", label="dense")
    axes.bar(places, [now[name] for name in dense], color="#3b75af", label="kept")
    step = -(-len(dense) // MOST_LABELS)
    axes.set_xticks(places[::step], list(dense)[::step], rotation=90, size=7, parse_math=False)
    axes.set_ylabel("outputs")
    axes.legend()
    return figure
