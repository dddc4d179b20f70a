"""The frame around every command's work."""

import shlex
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from datetime import timedelta
from typing import Any, TypeVar

import torch

from bayesnas.engine.hardware import Hardware
from bayesnas.engine.observer import Observer
from bayesnas.errors import UserError
from bayesnas.runs.folder import RunFolder
from bayesnas.runs.monitor import Follower, Monitor

Outcome = TypeVar("Outcome")
Result = dict[str, Any]


def execute(
    folder: RunFolder,
    hardware: Hardware,
    work: Callable[[Observer], Outcome],
    store: Callable[[Outcome], Result],
    summarise: Callable[[Result], None],
) -> None:
    """Every rank does the `work`; the first holds the folder, stores and summarises.

    A finished run is only summarised again.
    """
    with ExitStack() as stack:
        if hardware.rank == 0:
            stack.enter_context(folder.claimed())
        hardware.wait()
        if folder.result() is None:
            observer = Follower(folder) if hardware.rank else Monitor(folder)
            try:
                with observer.watching():
                    outcome = work(observer)
            except (torch.OutOfMemoryError, MemoryError) as error:
                raise UserError(
                    "Out of memory: lower batch_size, or the network's size."
                ) from error
            if isinstance(observer, Monitor):
                folder.finish({**store(outcome), "seconds": round(observer.seconds, 1)})
        elif hardware.rank == 0:
            print(f"{folder.path} is finished, and stays as it is.")
        if hardware.rank == 0 and (result := folder.result()):
            summarise(result)


def print_summary(
    folder: RunFolder, result: Result, rows: Mapping[str, str], next_step: str
) -> None:
    rows = {
        **rows,
        "time": str(timedelta(seconds=round(result["seconds"]))),
        "curves": shlex.join(["tensorboard", "--logdir", str(folder.path)]),
    }
    width = max(map(len, rows))
    print(
        "", *(f"{name:{width}}  {value}" for name, value in rows.items()), "", next_step, sep="\n"
    )
