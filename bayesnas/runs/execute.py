"""The frame around every command's work."""

import shlex
from collections.abc import Callable
from contextlib import ExitStack, suppress
from datetime import timedelta
from typing import Any, TypeVar

from bayesnas.engine.hardware import Hardware
from bayesnas.engine.observer import Observer
from bayesnas.engine.verdict import Verdict
from bayesnas.errors import UserError
from bayesnas.runs.folder import RunFolder
from bayesnas.runs.memory import reusing_memory
from bayesnas.runs.monitor import Follower, Monitor
from bayesnas.runs.report import draw_history, render_report
from bayesnas.runs.summary import Summary

Outcome = TypeVar("Outcome")
Result = dict[str, Any]


def execute(
    folder: RunFolder,
    hardware: Hardware,
    work: Callable[[Observer], Outcome],
    store: Callable[[Outcome], Result],
    summarise: Callable[[Result], Summary],
    calibrate: Callable[[Outcome], Result] | None = None,
) -> None:
    """Every rank does the `work`; the first holds the folder, stores, reports and summarises.

    A finished run is only summarised again. `calibrate` adds to a result that is already safe on
    disk, so that no failure in it, not even a kill, can lose the run.
    """

    def summary_of(result: Result) -> Summary:
        summary = summarise(result)
        if result.get("verdict"):
            summary.verdict.insert(0, str(Verdict(**result["verdict"])))
        summary.facts["time"] = str(timedelta(seconds=round(result["seconds"])))
        return summary

    def finish(result: Result, monitor: Monitor, history: dict[str, bytes]) -> Result:
        result = {**result, "seconds": round(monitor.seconds, 1)}
        folder.write("report.html", render_report(folder, summary_of(result), history))
        folder.finish(result)
        return result

    with hardware.together(), ExitStack() as stack:
        if hardware.rank == 0:
            stack.enter_context(folder.claimed())
        hardware.wait()
        if (result := folder.result()) is None:
            observer = Follower(folder) if hardware.rank else Monitor(folder)
            with observer.watching(), reusing_memory():
                outcome = work(observer)
            if isinstance(observer, Monitor):
                stored, history = store(outcome), draw_history(folder)
                result = finish(stored, observer, history)
                try:
                    if calibrate and (added := calibrate(outcome)):
                        result = finish(stored | added, observer, history)
                except Exception as error:
                    cause = _one_line(error)
                    result = stored | {"no_calibration": cause, "seconds": result["seconds"]}
                    with suppress(UserError):  # the disk may be full
                        finish(result, observer, history)
        elif hardware.rank == 0:
            print(f"{folder.path} is finished, and stays as it is.")
    if hardware.rank == 0 and result is not None:
        summary = summary_of(result)
        summary.facts["report"] = str(folder.path / "report.html")
        summary.facts["curves"] = shlex.join(["tensorboard", "--logdir", str(folder.path)])
        print(summary)


def _one_line(error: Exception) -> str:
    line = str(error).strip().partition("\n")[0]
    return line if isinstance(error, UserError) else f"{type(error).__name__} {line}".strip()
