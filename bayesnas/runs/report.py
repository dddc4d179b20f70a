"""`report.html`: one self-contained page, made from a run's summary and TensorBoard events."""

import base64
import io
import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from matplotlib.colors import TwoSlopeNorm
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from bayesnas.bayes.updates import ZERO_ENTROPY
from bayesnas.runs.folder import RunFolder
from bayesnas.runs.summary import Summary

Curves = dict[str, dict[int, float]]  # by tag, then by step

ROWS_A_PANEL = 56
MOST_PANELS = 8
LOG_RANGE = 30  # a loss that falls by more would look flat on a linear axis


def render_report(
    folder: RunFolder, summary: Summary, history: dict[str, bytes] | None = None
) -> bytes:
    """`history` is `draw_history(folder)`, if that is at hand."""
    figures = {title: _png(draw()) for title, draw in summary.figures.items()}
    template = (Path(__file__).parent / "report.html.jinja").read_text(encoding="utf-8")
    page = jinja2.Template(template, autoescape=True).render(
        command=folder.config["command"],
        summary=summary,
        figures=_encoded(figures),
        history=_encoded(draw_history(folder) if history is None else history),
        is_numeric=_is_numeric,
        config=(folder.path / "config.yaml").read_text(encoding="utf-8"),
    )
    return page.encode(errors="replace")


def draw_history(folder: RunFolder) -> dict[str, bytes]:
    """The run's events as PNG pictures, by title."""
    # TensorBoard warns of the events that it drops after a resumed run's checkpoint.
    logging.getLogger("tensorboard").setLevel(logging.ERROR)
    keep = {"scalars": 0, "images": 1}  # all, and the last
    events = EventAccumulator(str(folder.path / "tensorboard"), size_guidance=keep).Reload()
    tags = events.Tags()
    curves = {tag: {e.step: e.value for e in events.Scalars(tag)} for tag in tags["scalars"]}
    pictures = {tag: events.Images(tag)[-1].encoded_image_string for tag in tags["images"]}
    return pictures | {title: _png(figure) for title, figure in _charts(curves)}


def _encoded(pictures: dict[str, bytes]) -> dict[str, str]:
    return {title: base64.b64encode(png).decode() for title, png in pictures.items()}


def _is_numeric(rows: Sequence[Sequence[str]], column: int) -> bool:
    """A column of figures is aligned on the right. Its first few cells show what it is."""
    return any(re.fullmatch(r"-?\d[\d.,]*(e[-+]\d+)?%?", row[column]) for row in rows[1:5])


def _charts(curves: Curves) -> Iterator[tuple[str, Figure]]:
    if "train/loss" in curves:
        yield "training", _training(curves)
    if "size/params" in curves and "train/accuracy" in curves:
        yield "accuracy against size", _accuracy_against_size(curves)
    variances = {
        tag.partition("/")[2]: c for tag, c in curves.items() if tag.startswith("variance/")
    }
    if variances:
        yield "variances over time", _variances(variances)


def _panels(count: int) -> tuple[Figure, Any]:
    figure = Figure(figsize=(10, 3.2), layout="constrained")
    return figure, figure.subplots(1, count, squeeze=False)[0]


def _training(curves: Curves) -> Figure:
    names = [name for name in ("loss", "accuracy") if f"train/{name}" in curves]
    figure, panels = _panels(len(names))
    for axes, name in zip(panels, names, strict=True):
        for split, style in {"train": "-", "validation": "o-"}.items():
            if curve := curves.get(f"{split}/{name}"):
                axes.plot(list(curve), list(curve.values()), style, label=split, markersize=3)
        axes.set(xlabel="step", ylabel=name)
        losses = curves["train/loss"].values()
        if name == "loss" and 0 < LOG_RANGE * min(losses) < max(losses):
            axes.set_yscale("log")
        axes.legend()
    return figure


def _accuracy_against_size(curves: Curves) -> Figure:
    split = "validation" if "validation/accuracy" in curves else "train"
    accuracy = curves[f"{split}/accuracy"]
    figure, panels = _panels(2)
    for axes, (tag, label) in zip(
        panels, [("params", "parameters"), ("macs", "MACs")], strict=True
    ):
        sizes = curves[f"size/{tag}"]
        at_cycles = np.interp(list(sizes), list(accuracy), list(accuracy.values()))
        axes.plot(list(sizes.values()), at_cycles, "o-")
        axes.set(xlabel=f"{label} after each cycle", ylabel=f"{split} accuracy")
        axes.xaxis.set_major_formatter(EngFormatter())
        axes.locator_params("x", nbins=5)
        axes.invert_xaxis()
    return figure


def _variances(variances: Curves) -> Figure:
    """A row for each group, blank once it is removed. Red is below zero entropy."""
    steps = sorted({step for curve in variances.values() for step in curve})
    names = list(variances)[: ROWS_A_PANEL * MOST_PANELS]
    values = np.array([[variances[name].get(step, np.nan) for step in steps] for name in names])
    count = -(-len(names) // ROWS_A_PANEL)
    rows, columns = -(-count // 2), min(count, 2)
    height = rows * (0.7 + 0.125 * min(len(names), ROWS_A_PANEL)) + 0.8
    figure = Figure(figsize=(10, height), layout="constrained")
    colours = TwoSlopeNorm(ZERO_ENTROPY, 0, 1)
    for index, part in enumerate(np.array_split(np.arange(len(names)), count)):
        axes = figure.add_subplot(rows, columns, index + 1)
        extent = (0.5, len(steps) + 0.5, len(part) - 0.5, -0.5)
        image = axes.imshow(values[part], "coolwarm_r", colours, aspect="auto", extent=extent)
        axes.set_yticks(range(len(part)), [names[i] for i in part], size=7, parse_math=False)
        axes.set_xlabel("cycle")
        axes.locator_params("x", integer=True, min_n_ticks=1)
    label = "prior variance; red has no entropy, and blank is removed"
    ticks = [0, ZERO_ENTROPY, 0.5, 1]
    figure.colorbar(image, ax=figure.axes, location="top", aspect=60, label=label, ticks=ticks)
    return figure


def _png(figure: Figure) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=100)
    return file.getvalue()
