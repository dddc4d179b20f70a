"""Which part of an image a network sees, and how that is resized."""

from collections.abc import Sequence
from dataclasses import dataclass

INTERPOLATIONS = ("bilinear", "bicubic")


@dataclass(frozen=True)
class Framing:
    """The largest central part with the input's proportions is cropped to `crop_pct` of its sides.

    With `squash`, that part is the whole image, and resizing changes its proportions.
    """

    crop_pct: float = 1.0
    interpolation: str = "bilinear"
    squash: bool = False

    def __post_init__(self) -> None:
        if not 0 < self.crop_pct <= 1 or self.interpolation not in INTERPOLATIONS:
            raise ValueError(f"{self} is out of range")

    def kept(self, sides: Sequence[int], wanted: Sequence[int]) -> list[float]:
        """The sides of the part that is kept, of an image with `sides`."""
        scale = min(have / want for have, want in zip(sides, wanted, strict=True))
        whole = sides if self.squash else [scale * side for side in wanted]
        return [min(have, self.crop_pct * side) for have, side in zip(sides, whole, strict=True)]
