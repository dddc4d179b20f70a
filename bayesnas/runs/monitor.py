"""Watching a command: the progress bar, TensorBoard, the log, checkpoints and signals."""

import signal
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from torch.utils.tensorboard import SummaryWriter

from bayesnas.engine.observer import Observer, State, Stretch
from bayesnas.engine.progress import ProgressBar
from bayesnas.runs import checkpoint
from bayesnas.runs.folder import RunFolder

CHECKPOINT = "checkpoint.safetensors"
CHECKPOINT_SECONDS = 60
LINE_SECONDS = 30  # between lines of progress in the log, and where there is no terminal


class Follower(Observer):
    """What every rank does: resume from the folder, and stop at a step's end on a signal."""

    wants_scores = True

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        file = folder.path / CHECKPOINT
        self._restored = checkpoint.read(file) if file.exists() else None

    def restore(self) -> State | None:
        state, self._restored = self._restored, None
        return state

    @contextmanager
    def watching(self) -> Iterator[None]:
        def request_stop(number: int, frame: object) -> None:
            self.stop_requested = True
            signal.signal(signal.SIGINT, signal.default_int_handler)  # a second Ctrl-C is instant

        before = {n: signal.signal(n, request_stop) for n in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)


class Monitor(Follower):
    """What the first rank does besides."""

    def __init__(self, folder: RunFolder) -> None:
        super().__init__(folder)
        state = self._restored or {}
        self._started = time.monotonic() - float(state.get("seconds", 0))
        self._first_step = int(state.get("step", 0))
        self._saved = self._logged = time.monotonic()
        self._shown = ProgressBar(folder.config["command"], self._first_step)

    @property
    def seconds(self) -> float:
        """The time that the run has taken, over all its starts."""
        return time.monotonic() - self._started

    @contextmanager
    def watching(self) -> Iterator[None]:
        # Events that an interrupted run wrote after its checkpoint are hidden.
        purge = self._first_step + 1
        self._board = SummaryWriter(str(self.folder.path / "tensorboard"), purge_step=purge)
        with super().watching(), self._board, self._shown.bar:
            if self._first_step:
                self.log(f"Resuming {self.folder.path} at step {self._first_step}")
            yield

    def log(self, line: str, *, show: bool = True) -> None:
        with (self.folder.path / "log.txt").open("a", encoding="utf-8") as file:
            print(f"[{timedelta(seconds=round(self.seconds))}] {line}", file=file)
        if show:
            self._shown.log(line)

    def progress(self, step: int, total: int) -> None:
        self._shown.progress(step, total)
        if time.monotonic() - self._logged > LINE_SECONDS:
            self._logged = time.monotonic()
            self.log(f"step {step}/{total}, {self._shown.status}", show=self._shown.bar.disable)

    def expect(self, stretches: Sequence[Stretch]) -> None:
        self._shown.expect(stretches)

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        for tag, value in values.items():
            self._board.add_scalar(tag, value, step)
        self._shown.scalars(step, values)

    def figure(self, step: int, tag: str, draw: Callable[[], Any]) -> None:
        self._board.add_figure(tag, draw(), step, close=False)

    def checkpoint_due(self) -> bool:
        return time.monotonic() - self._saved > CHECKPOINT_SECONDS

    def save(self, state: Callable[[], State]) -> None:
        self._board.flush()
        seconds = torch.tensor(self.seconds)
        self.folder.write(CHECKPOINT, checkpoint.encode({**state(), "seconds": seconds}))
        self._saved = time.monotonic()
