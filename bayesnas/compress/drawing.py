"""Pictures of a compression: each layer's width, and what each size scores."""

from collections.abc import Mapping
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, PercentFormatter

MOST_LABELS, LONGEST_LABEL = 60, 32
LEAST_SPAN = 0.02  # of the scores' axis, so that a trifle does not fill it
COSTS = {"params": "parameters", "macs": "MACs", "latency_ms": "ms a batch, in PyTorch"}


def draw_widths(dense: Mapping[str, int], now: Mapping[str, int]) -> Figure:
    step = -(-len(dense) // MOST_LABELS)
    names = list(dense)[::step]
    labels = [x if len(x) <= LONGEST_LABEL else f"…{x[1 - LONGEST_LABEL :]}" for x in names]
    figure = Figure(figsize=(10, 3 + 0.055 * max(map(len, labels))), dpi=100, layout="constrained")
    axes, places = figure.subplots(), range(len(dense))
    axes.bar(places, list(dense.values()), color="#d5d8dd", label="dense")
    axes.bar(places, [now[name] for name in dense], color="#3b75af", label="kept")
    axes.set_xticks(places[::step], labels, rotation=90, size=7, parse_math=False)
    axes.set_ylabel("outputs")
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    return figure


def draw_trade_off(result: Mapping[str, Any], score: str, label: str) -> Figure:
    """`result` is a run's `result.json`, and `score` one of its keys."""
    dense, sizes = result["dense"], sorted(result["sizes"], key=lambda size: -size["macs"])
    figure = Figure(figsize=(10, 3.4), layout="constrained")
    panels = figure.subplots(1, len(COSTS), sharey=True)
    for axes, (cost, name) in zip(panels, COSTS.items(), strict=True):
        others = [size for size in sizes if cost in size]
        for networks, style, options in (
            ([dense, *others], ":", {"color": "0.6"}),
            ([dense], "s", {"color": "0.35", "label": "dense"}),
            (others, "o", {"color": "C0", "label": "other sizes, without fine-tuning"}),
            ([result], "*", {"color": "C1", "label": "compressed", "markersize": 14}),
        ):
            if networks:
                axes.plot(
                    [x[cost] for x in networks], [x[score] for x in networks], style, **options
                )
        axes.set_xlim(0, 1.08 * max(x[cost] for x in (dense, *others, result)))
        axes.set_xlabel(name)
        axes.margins(y=0.15)
        axes.locator_params("x", nbins=5)
        axes.grid(alpha=0.25)
        if cost != "latency_ms":
            axes.xaxis.set_major_formatter(EngFormatter())
    low, high = panels[0].get_ylim()
    more = max(LEAST_SPAN * max(abs(high), 1) - (high - low), 0) / 2
    panels[0].set(ylabel=label, ylim=(low - more, high + more))
    if score.endswith("accuracy"):
        panels[0].yaxis.set_major_formatter(PercentFormatter(1))
    handles = panels[0].get_legend_handles_labels()
    figure.legend(*handles, loc="outside upper center", ncols=3, frameon=False)
    return figure
