"""A progress bar, for the commands and for the Python functions."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from bayesnas.engine.forecast import Forecast
from bayesnas.engine.observer import Observer, Stretch


class ProgressBar(Observer):
    wants_scores = True

    def __init__(self, name: str, first_step: int = 0) -> None:
        self.bar = Progress(
            TextColumn("{task.description}"),
            BarColumn(),
            MofNCompleteColumn(),
            TextColumn("{task.fields[status]}"),
            console=Console(stderr=True),
            refresh_per_second=2,
        )
        self.bar.disable = not (self.bar.console.is_terminal or self.bar.console.is_jupyter)
        self._figures, self._forecast = "", Forecast()
        self._task = self.bar.add_task(name, total=None, completed=first_step, status="")

    @property
    def status(self) -> str:
        seconds = self._forecast.seconds_left
        left = "-:--:--" if seconds is None else timedelta(seconds=round(seconds))
        return f"{left} left  {self._figures}"

    def log(self, line: str) -> None:
        self.bar.console.print(line, markup=False, highlight=False, soft_wrap=True)

    def progress(self, step: int, total: int) -> None:
        self._forecast.after_step(step, total)
        self.bar.update(self._task, completed=step, total=total, status=self.status)

    def expect(self, stretches: Sequence[Stretch]) -> None:
        self._forecast.after_cycle(stretches)

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        if shown := [tag for tag in ("train/loss", "train/accuracy") if tag in values]:
            self._figures = "  ".join(f"{tag[6:]} {values[tag]:.3f}" for tag in shown)


@contextmanager
def showing_progress(name: str, wanted: bool | None) -> Iterator[Observer]:
    """With None, only at a terminal or in a notebook."""
    shown = ProgressBar(name)
    if wanted is False or (wanted is None and shown.bar.disable):
        yield Observer()
    else:
        with shown.bar:
            yield shown
