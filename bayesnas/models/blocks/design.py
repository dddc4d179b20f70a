"""A chain of blocks as plain data, and its size."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from math import prod
from typing import NamedTuple

FORMAT, SPACE = 1, "blocks"
KINDS = ("plain", "residual", "inverted", "stem", "pool")
WITH_HIDDEN = ("residual", "inverted", "stem")


class LayerDesign(NamedTuple):
    """A convolution and its norm. In a table's network it is a linear layer."""

    inputs: int
    outputs: int
    kernel: int = 1
    stride: int = 1
    depthwise: bool = False


@dataclass(frozen=True)
class BranchDesign:
    """Layers with a ReLU between them; `hidden` is the width there.

    plain: a convolution, and a ReLU after it.
    residual: two convolutions.
    inverted: a 1x1, a depthwise and a 1x1 convolution.
    stem: as `inverted`, but its first convolution has the kernel too, before any down-sampling.
    pool: an average pool and a 1x1 convolution.
    """

    kind: str
    kernel: int = 1
    hidden: int = 0

    def layers(self, inputs: int, outputs: int, stride: int) -> list[LayerDesign]:
        kernel, hidden = self.kernel, self.hidden
        if self.kind == "pool":
            return [LayerDesign(inputs, outputs)]
        if self.kind == "plain":
            return [LayerDesign(inputs, outputs, kernel, stride)]
        if self.kind == "residual":
            return [
                LayerDesign(inputs, hidden, kernel, stride),
                LayerDesign(hidden, outputs, kernel),
            ]
        return [
            LayerDesign(inputs, hidden, kernel if self.kind == "stem" else 1),
            LayerDesign(hidden, hidden, kernel, stride, depthwise=True),
            LayerDesign(hidden, outputs),
        ]

    def __str__(self) -> str:
        kernel = "" if self.kind == "pool" else f"_{self.kernel}"
        return f"{self.kind}{kernel}" + (f"({self.hidden})" if self.hidden else "")


@dataclass(frozen=True)
class BlockDesign:
    """The sum of its branches and, with `skip`, of its input."""

    branches: tuple[BranchDesign, ...]
    width: int
    stride: int = 1
    skip: bool = False

    def __str__(self) -> str:
        return " + ".join(["input"] * self.skip + [str(branch) for branch in self.branches])


@dataclass(frozen=True)
class BlockArchitecture:
    """The blocks, the mean over all positions, a layer of `hidden` units if any, and the outputs.

    A `table` is flattened, and the network reads only its `columns`, if those are given.
    `dataset` and `loss` are what the command `train` uses by default.
    """

    input_shape: tuple[int, ...]
    outputs: int
    blocks: tuple[BlockDesign, ...]
    hidden: int = 0
    table: bool = False
    columns: tuple[int, ...] | None = None
    dataset: str | None = None
    loss: str | None = None

    space = SPACE

    @property
    def axes(self) -> int:
        """Those that its kernels move along."""
        return 0 if self.table else len(self.input_shape) - 1

    @property
    def inputs(self) -> int:
        if not self.table:
            return self.input_shape[0]
        return prod(self.input_shape) if self.columns is None else len(self.columns)

    def placed(self) -> Iterator[tuple[BlockDesign, int, tuple[int, ...]]]:
        """Each block with the width and the sides of its input."""
        width, sides = self.inputs, self.input_shape[1 : 1 + self.axes]
        for block in self.blocks:
            yield block, width, sides
            width, sides = block.width, strided(sides, block.stride)

    def sizes(self) -> dict[str, int]:
        """What `count_params` and `count_macs` give for its network."""
        params = macs = 0
        for block, inputs, given in self.placed():
            for branch in block.branches:
                sides = strided(given, block.stride if branch.kind == "pool" else 1)
                for layer in branch.layers(inputs, block.width, block.stride):
                    reads = (1 if layer.depthwise else layer.inputs) * layer.kernel**self.axes
                    sides = strided(sides, layer.stride)
                    params += (reads + 2) * layer.outputs
                    macs += reads * layer.outputs * prod(sides)
        width = self.blocks[-1].width
        head = width * self.hidden + (self.hidden or width) * self.outputs
        return {"params": params + head + self.hidden + self.outputs, "macs": macs + head}

    def notation(self) -> list[str]:
        """A line for each block, which ends with the shape that it gives."""
        return [
            f"{block} -> {' x '.join(map(str, (block.width, *strided(sides, block.stride))))}"
            for block, _, sides in self.placed()
        ]

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT, "space": SPACE, **asdict(self)}, indent=2) + "\n"


def strided(sides: tuple[int, ...], stride: int) -> tuple[int, ...]:
    return tuple(-(-side // stride) for side in sides)
