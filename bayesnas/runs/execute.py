"""The frame around every command's work."""

import shlex
from collections.abc import Callable
from contextlib import ExitStack
from datetime import timedelta
from typing import Any, TypeVar

from bayesnas.engine.hardware import Hardware
from bayesnas.engine.observer import Observer
from bayesnas.runs.folder import RunFolder
from bayesnas.runs.monitor import Follower, Monitor
from bayesnas.runs.report import render_report
from bayesnas.runs.summary import Summary

Outcome = TypeVar("Outcome")
Result = dict[str, Any]


def execute(
    folder: RunFolder,
    hardware: Hardware,
    work: Callable[[Observer], Outcome],
    store: Callable[[Outcome], Result],
    summarise: Callable[[Result], Summary],
) -> None:
    """Every rank does the `work`; the first holds the folder, stores, reports and summarises.

    A finished run is only summarised again.
    """

    def summary_of(result: Result) -> Summary:
        summary = summarise(result)
        summary.facts["time"] = str(timedelta(seconds=round(result["seconds"])))
        return summary

    with ExitStack() as stack:
        if hardware.rank == 0:
            stack.enter_context(folder.claimed())
        hardware.wait()
        if (result := folder.result()) is None:
            observer = Follower(folder) if hardware.rank else Monitor(folder)
            with observer.watching():
                outcome = work(observer)
            if isinstance(observer, Monitor):
                result = {**store(outcome), "seconds": round(observer.seconds, 1)}
                folder.write("report.html", render_report(folder, summary_of(result)))
                folder.finish(result)
        elif hardware.rank == 0:
            print(f"{folder.path} is finished, and stays as it is.")
    if hardware.rank == 0 and result is not None:
        summary = summary_of(result)
        summary.facts["report"] = str(folder.path / "report.html")
        summary.facts["curves"] = shlex.join(["tensorboard", "--logdir", str(folder.path)])
        print(summary)
