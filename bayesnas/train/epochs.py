"""Training to the end, with a line for each epoch."""

from collections.abc import Callable

from bayesnas.engine.observer import Observer
from bayesnas.engine.scoring import Scores, reported
from bayesnas.engine.trainer import Trainer


def resume(trainer: Trainer, observer: Observer) -> None:
    """For a model whose shapes never change."""
    trainer.observer = observer
    if (state := observer.restore()) is not None:
        trainer.load(state)
        trainer.load_stage(state)


def train_epochs(trainer: Trainer, validate: Callable[[], Scores | None]) -> None:
    observer, length = trainer.observer, len(trainer.batches)
    epochs = trainer.total // length
    for epoch in range(trainer.step // length + 1, epochs + 1):
        trainer.train(epoch * length)
        scores = validate() if observer.wants_scores else None
        observer.log(f"epoch {epoch}/{epochs}{reported(observer, trainer.step, scores)}")
    trainer.save()
    trainer.hardware.share(trainer.model.buffers())
