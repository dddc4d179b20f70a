"""The sentence that a run's summary opens with."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Verdict:
    """`measure` names the scores. There is no `before` in a resumed search."""

    measure: str
    before: float | None
    after: float
    samples: int | None  # None for the user's own score
    held_out: bool  # False if they are training samples, as none could be set apart
    chance: float | None
    note: str = ""

    def shown(self, score: float) -> str:
        forms = {"accuracy": f"{score:.2%}", "loss": f"{0 - score:.4g}"}
        return forms.get(self.measure, f"{score:.4g}")

    def __str__(self) -> str:
        shown = self.shown
        before = "" if self.before is None else f"{shown(self.before)} before, "
        kind = "held-out" if self.held_out else "training"
        basis = "" if self.samples is None else f", on {self.samples:,} {kind} samples"
        chance = "" if self.chance is None else f"; chance is {shown(self.chance)}"
        name = self.measure[:1].upper() + self.measure[1:]
        line = f"{name}: {before}{shown(self.after)} after{basis}{chance}."
        return f"{line} {self.note}".rstrip()
