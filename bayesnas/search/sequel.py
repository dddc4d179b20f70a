"""Watching a second training that belongs to the same run as a first."""

from collections.abc import Callable, Mapping

from bayesnas.engine.observer import Observer, State, within
from bayesnas.engine.trainer import Trainer


class Sequel(Observer):
    """Its steps count on from those of `first`, and its checkpoints hold that one's last state.

    `restored` is the run's checkpoint, if there was one.
    """

    def __init__(self, name: str, first: Trainer, restored: State | None = None) -> None:
        self._name, self._first, self._observer = name, first, first.observer
        self._restored = within(restored or {}, name) or None
        self.wants_scores = self._observer.wants_scores

    @property
    def stop_requested(self) -> bool:  # type: ignore[override]
        return self._observer.stop_requested

    def log(self, line: str) -> None:
        self._observer.log(f"{self._name}: {line}")

    def progress(self, step: int, total: int) -> None:
        self._observer.progress(self._first.step + step, self._first.step + total)

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        named = {f"{self._name}/{tag}": value for tag, value in values.items()}
        self._observer.scalars(step, named)

    def checkpoint_due(self) -> bool:
        return self._observer.checkpoint_due()

    def save(self, state: Callable[[], State]) -> None:
        def both() -> State:
            return self._first.state() | {f"{self._name}.{key}": x for key, x in state().items()}

        self._observer.save(both)

    def restore(self) -> State | None:
        return self._restored
