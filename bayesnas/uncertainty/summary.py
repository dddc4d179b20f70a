"""A run's calibration as a table and a reliability diagram."""

from functools import partial

from matplotlib.figure import Figure

from bayesnas.runs.execute import Result
from bayesnas.runs.summary import Summary

SIDES = ("point", "posterior")
SCORES = {
    "log_likelihood": ("log-likelihood", ".4f"),
    "ece": ("expected calibration error", ".2%"),
    "accuracy": ("accuracy", ".2%"),
}


def with_calibration(summary: Summary, result: Result) -> Summary:
    if "no_calibration" in result:
        summary.facts["no calibration"] = result["no_calibration"]
    if found := result.get("calibration"):
        rows = [
            [name, *(format(found[side][key], form) for side in SIDES)]
            for key, (name, form) in SCORES.items()
        ]
        title = f"calibration on {found['samples']:,} {found['split']} samples"
        summary.tables[title] = [["", *SIDES], *rows]
        summary.facts["posterior"] = (
            f"scale {found['scale']:.3g}, tuned on {found['tuned_on']:,} validation samples"
        )
        summary.figures["reliability"] = partial(_reliability, found)
    return summary


def _reliability(found: Result) -> Figure:
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    curve, counts = figure.subplots(1, 2)
    curve.plot([0, 1], [0, 1], ":", color="grey", label="calibrated")
    for side, size in zip(SIDES, (8, 4), strict=True):  # at a scale of zero they coincide
        bins = found[side]["bins"]
        curve.plot(bins["confidence"], bins["accuracy"], "o-", label=side, markersize=size)
        counts.plot(bins["confidence"], bins["count"], "o-", markersize=size)
    curve.set(xlabel="confidence", ylabel=f"{found['split']} accuracy")
    counts.set(xlabel="confidence", ylabel="samples in the bin", yscale="log")
    counts.set_xlim(curve.get_xlim())
    curve.legend()
    return figure
