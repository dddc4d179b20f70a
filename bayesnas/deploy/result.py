"""What an export gives back."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ExportResult:
    """Plain data, which `asdict` makes fit for JSON. Printing it gives a summary."""

    format: str
    quantize: str | None  # None if int8 was asked for, but no layer could have it
    bytes: int
    inputs: dict[str, tuple[int | str, ...]]  # an axis with a name takes any length
    outputs: list[str]
    measure: str | None  # "accuracy" or "loss"; None without labels
    score: float | None  # the file's: the accuracy, or minus the loss
    model_score: float | None  # the model's, on the same samples
    divergence: float  # of the file's outputs from the model's
    samples: int
    float_layers: list[str]  # those that int8 harms
    notes: list[str]

    def __str__(self) -> str:
        shapes = (f"{name} [{', '.join(map(str, shape))}]" for name, shape in self.inputs.items())
        found = f"divergence {self.divergence:.2g}"
        if self.score is not None and self.model_score is not None:
            sign, form = (1, ".2%") if self.measure == "accuracy" else (-1, ".4g")
            file, model = (format(sign * x, form) for x in (self.score, self.model_score))
            found = f"{self.measure} {file} (the model has {model}), {found}"
        lines = [
            f".{self.format} in {self.quantize or 'floating point'}, {self.bytes / 1e6:.3g} MB",
            f"takes {', '.join(shapes)}; returns {', '.join(self.outputs)}",
            f"on {self.samples:,} samples: {found}",
        ]
        if layers := self.float_layers:
            more = f" and {len(layers) - 4} more" if len(layers) > 4 else ""
            lines.append(f"left in floating point: {', '.join(layers[:4])}{more}")
        return "\n".join([*lines, *self.notes])
