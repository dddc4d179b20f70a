"""A dense model that is no better than chance is refused as a teacher."""

from collections.abc import Callable

from bayesnas.engine.scoring import Scores
from bayesnas.errors import UserError

SAMPLES_TO_REFUSE = 2048


def check_teacher(scores: Scores, scored_on: Callable[[int], Scores]) -> None:
    """A weak model needs more samples than `scores` have to show that it is better."""
    if _at_chance(scores):
        _refuse_at_chance(scored_on(SAMPLES_TO_REFUSE))


def _at_chance(scores: Scores) -> bool:
    return scores.chance is not None and not scores.chance.beaten


def _refuse_at_chance(scores: Scores) -> None:
    if scores.chance is None or not _at_chance(scores):
        return
    found = f"a loss of {scores.loss:.4g}"
    if scores.chance.score is not None and scores.accuracy is not None:
        found = f"an accuracy of {scores.accuracy:.1%}, where chance is {scores.chance.score:.1%},"
    elif scores.chance.score is not None:
        found += f", where a constant has {-scores.chance.score:.4g},"
    raise UserError(
        f"The dense model is no better than chance, so it cannot teach: it has {found} on "
        f"{scores.samples:,} training samples. Check its weights, the inputs' scaling and the "
        "labels; train it first (dense.epochs); or set distil=0."
    )
