"""A progress bar, for the commands and for the Python functions."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from bayesnas.engine.observer import Observer


class ProgressBar(Observer):
    wants_scores = True

    def __init__(self, name: str, first_step: int = 0) -> None:
        self.bar = Progress(
            TextColumn("{task.description}"),
            BarColumn(),
            MofNCompleteColumn(),
            TimeRemainingColumn(),
            TextColumn("left  {task.fields[status]}"),
            console=Console(stderr=True),
            refresh_per_second=2,
            speed_estimate_period=120,
        )
        self.bar.disable = not (self.bar.console.is_terminal or self.bar.console.is_jupyter)
        self.status = ""
        self._task = self.bar.add_task(name, total=None, completed=first_step, status="")

    def log(self, line: str) -> None:
        self.bar.console.print(line, markup=False, highlight=False, soft_wrap=True)

    def progress(self, step: int, total: int) -> None:
        self.bar.update(self._task, completed=step, total=total, status=self.status)

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        if shown := [tag for tag in ("train/loss", "train/accuracy") if tag in values]:
            self.status = "  ".join(f"{tag[6:]} {values[tag]:.3f}" for tag in shown)


@contextmanager
def showing_progress(name: str, wanted: bool | None) -> Iterator[Observer]:
    """With None, only at a terminal or in a notebook."""
    shown = ProgressBar(name)
    if wanted is False or (wanted is None and shown.bar.disable):
        yield Observer()
    else:
        with shown.bar:
            yield shown
