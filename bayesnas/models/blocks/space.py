"""The supernet and the plain network that suit some data, at any size."""

from bisect import bisect_right
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice

from bayesnas.errors import UserError
from bayesnas.models.blocks.design import BlockArchitecture, BlockDesign, BranchDesign, strided

SURPLUS = 3.5  # the supernet's size over the budget
MOST_SURPLUS = 12  # where its layers would be too thin to leave a choice, and cost little time
WIDTHS = [2 ** (step / 32) for step in range(32, 10 * 32)]  # of the first block
MOST_GROWTH = 8  # from that width to the last resolution's
# For each number of axes: the stride, the small and the large kernel, and the shortest useful side.
STRIDES, KERNELS, LAST_SIDES = (1, 4, 2), ((1, 1), (7, 15), (3, 5)), (1, 16, 4)
MANY_STRIDES = 5  # after so many, a side may stay twice as long
LEAST_WIDTH, MOST_DEPTH = (32, 8, 8), (4, 6, 6)  # deeper supernets must be much wider too
HIDDEN = {"inverted": 4, "residual": 0.5, "stem": 0.5}  # over the block's width, in a supernet
POOL = BranchDesign("pool")


@dataclass(frozen=True)
class BlockSpace:
    """`depth` counts the supernet's removable blocks at each resolution. They take turns among
    `operations`, such as `inverted_5`. What is None suits the budget and the data. All widths are
    rounded to a `multiple`.
    """

    input_shape: tuple[int, ...]
    outputs: int
    table: bool = False
    depth: int | None = None
    operations: tuple[str, ...] | None = None
    multiple: int = 1

    def __post_init__(self) -> None:
        if not 1 <= len(self.input_shape) <= 3 or min(*self.input_shape, self.outputs) < 1:
            raise UserError(
                "space=blocks takes samples of [columns], [channels, length] or [channels, height, "
                f"width] and at least one output, not {list(self.input_shape)} and {self.outputs}."
            )
        self._candidates()

    @property
    def axes(self) -> int:
        return 0 if self.table else len(self.input_shape) - 1

    def supernet_for(self, budget: Mapping[str, float]) -> BlockArchitecture:
        """`budget` has counts of `macs`, `params` or both."""

        def width_at(surplus: float, depth: int) -> float:
            sizes = {name: surplus * size for name, size in budget.items()}
            return widest(partial(self.supernet, depth=depth), sizes) or WIDTHS[0]

        least = LEAST_WIDTH[self.axes]
        for depth in [self.depth] if self.depth else range(MOST_DEPTH[self.axes], 0, -1):
            if (width := width_at(SURPLUS, depth)) >= least * depth**2 / 2:
                break
        if self.axes:
            width = max(width, min(least, width_at(MOST_SURPLUS, depth)))
        return self.supernet(width, depth)

    def supernet(self, width: float, depth: int) -> BlockArchitecture:
        """A block that strides has candidates side by side, and the others one each."""
        (small, large), blocks, before = KERNELS[self.axes], [], 0
        for stride, now in self._stages(width):
            if not before:
                stem = [self._branch("stem", small, now)] * (stride > 1)
                first = [BranchDesign("plain", small), *stem]
            else:
                inverted = self._branch("inverted", large, before)
                first = [POOL, inverted, self._branch("residual", small, now)]
            blocks.append(BlockDesign(tuple(first), before := now, stride))
            for kind, kernel in islice(cycle(self._candidates()), depth):
                blocks.append(BlockDesign((self._branch(kind, kernel, now),), now, skip=True))
        return self._finished(blocks)

    def plain(self, width: float) -> BlockArchitecture:
        """What one might write by hand: two inverted residual blocks at each resolution."""
        (small, _), blocks, before = KERNELS[self.axes], [], 0
        for stride, now in self._stages(width):
            first = POOL, BranchDesign("inverted", small, 3 * before)
            blocks.append(
                BlockDesign(first if before else (BranchDesign("plain", small),), now, stride)
            )
            second = BranchDesign("inverted", small, 3 * now)
            second = second if self.axes else BranchDesign("residual", 1, now)
            blocks.append(BlockDesign((second,), before := now, skip=True))
        return self._finished(blocks)

    def _stages(self, width: float) -> list[tuple[int, int]]:
        """The stride into each resolution, and the width there."""
        step, last = STRIDES[self.axes], LAST_SIDES[self.axes]
        sides = self.input_shape[1:] if self.axes else (1,)
        strides = [step if max(sides) > step**2 * last else 1]
        while max(sides := strided(sides, strides[-1])) > last * (
            1 + (len(strides) >= MANY_STRIDES)
        ):
            strides.append(step)
        growth = min(2, MOST_GROWTH ** (1 / max(len(strides) - 1, 1)))
        return [(stride, self._rounded(width * growth**i)) for i, stride in enumerate(strides)]

    def _rounded(self, width: float) -> int:
        return max(self.multiple * round(width / self.multiple), self.multiple, 2)

    def _branch(self, kind: str, kernel: int, width: int) -> BranchDesign:
        return BranchDesign(kind, kernel, self._rounded(width * (HIDDEN[kind] if self.axes else 2)))

    def _finished(self, blocks: list[BlockDesign]) -> BlockArchitecture:
        if not self.axes:
            return BlockArchitecture(self.input_shape, self.outputs, tuple(blocks), table=True)
        last = BlockDesign((BranchDesign("plain"),), width := 3 * blocks[-1].width)
        return BlockArchitecture(self.input_shape, self.outputs, (*blocks, last), width)

    def _candidates(self) -> list[tuple[str, int]]:
        small, large = KERNELS[self.axes]
        usual = [("inverted", small), ("inverted", large), ("residual", small)]
        if self.operations is None:
            return usual if self.axes else usual[-1:]
        kinds = ("inverted", "residual") if self.axes else ("residual",)
        kernels = range(1, 32 if self.axes else 2, 2)
        known = {f"{kind}_{kernel}": (kind, kernel) for kind in kinds for kernel in kernels}
        if not self.operations or not set(self.operations) <= known.keys():
            wanted = "inverted_K or residual_K, for odd K up to 31" if self.axes else "residual_1"
            raise UserError(f"space.operations={list(self.operations)} must list {wanted}.")
        return [known[name] for name in self.operations]


def widest(make: Callable[[float], BlockArchitecture], sizes: Mapping[str, float]) -> float | None:
    """The largest of `WIDTHS` at which the network is within `sizes`."""

    def over(width: float) -> bool:
        own = make(width).sizes()
        return any(own[name] > size for name, size in sizes.items())

    return WIDTHS[count - 1] if (count := bisect_right(WIDTHS, False, key=over)) else None
