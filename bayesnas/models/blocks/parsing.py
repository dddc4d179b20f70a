"""A chain of blocks from the fields of its `architecture.json`."""

from dataclasses import asdict, fields
from math import prod
from typing import Any

from bayesnas.errors import UserError
from bayesnas.models.blocks.design import (
    KINDS,
    WITH_HIDDEN,
    BlockArchitecture,
    BlockDesign,
    BranchDesign,
)
from bayesnas.models.fields import counted, optional, typed

MAX_WIDTH, MAX_KERNEL, MAX_STRIDE, MAX_BRANCHES, MAX_PARAMS = 2**16, 63, 8, 1000, 10**9


def parse_blocks(data: Any) -> BlockArchitecture:
    shape = typed(data, "", "input_shape", list)
    if not 1 <= len(shape) <= 3 or not all(type(size) is int and size > 0 for size in shape):
        raise UserError("input_shape must be one to three sizes, with the channels first")
    table = bool(optional(data, "", "table", bool)) or len(shape) == 1
    if (columns := optional(data, "", "columns", list)) is not None:
        known = all(type(column) is int and 0 <= column < prod(shape) for column in columns)
        if not (table and columns and known):
            raise UserError("columns must list some of a table's columns, by their numbers")
    listed = enumerate(typed(data, "", "blocks", list))
    architecture = BlockArchitecture(
        tuple(shape),
        counted(data, "", "outputs", 1, 1_000_000),
        tuple(_block(block, f"blocks[{index}].") for index, block in listed),
        counted({"hidden": 0} | data, "", "hidden", 0, MAX_WIDTH),
        table,
        columns and tuple(columns),
        optional(data, "", "dataset", str),
        optional(data, "", "loss", str),
    )
    check_blocks(architecture)
    return architecture


def check_blocks(architecture: BlockArchitecture) -> None:
    """Name the block that cannot be built."""
    if not 0 < sum(len(block.branches) for block in architecture.blocks) <= MAX_BRANCHES:
        raise UserError(f"blocks must have from 1 to {MAX_BRANCHES} branches in all")
    for index, (block, inputs, _) in enumerate(architecture.placed()):
        if block.skip and (block.stride, block.width) != (1, inputs):
            raise UserError(f"blocks[{index}].skip needs a stride of 1 and a width of {inputs}")
        moves = max(block.stride, *(branch.kernel for branch in block.branches)) > 1
        kinds = {branch.kind for branch in block.branches}
        if architecture.table and (moves or kinds - {"plain", "residual", "pool"}):
            raise UserError(f"blocks[{index}] has a stride or a kernel, but the data are a table")
    if architecture.sizes()["params"] > MAX_PARAMS:
        raise UserError(f"the network is over the limit of {MAX_PARAMS:,} parameters")


def _block(data: Any, where: str) -> BlockDesign:
    if not (branches := typed(data, where, "branches", list)):
        raise UserError(f"{where}branches is empty")
    data = {item.name: item.default for item in fields(BlockDesign)[2:]} | data
    return BlockDesign(
        tuple(_branch(branch, f"{where}branches[{i}].") for i, branch in enumerate(branches)),
        counted(data, where, "width", 1, MAX_WIDTH),
        counted(data, where, "stride", 1, MAX_STRIDE),
        typed(data, where, "skip", bool),
    )


def _branch(data: Any, where: str) -> BranchDesign:
    if (kind := typed(data, where, "kind", str)) not in KINDS:
        raise UserError(f"{where}kind is {kind!r}, not one of {', '.join(KINDS)}")
    data, has_hidden = asdict(BranchDesign(kind)) | data, int(kind in WITH_HIDDEN)
    if (kernel := counted(data, where, "kernel", 1, MAX_KERNEL)) % 2 == 0:
        raise UserError(f"{where}kernel must be odd")
    hidden = counted(data, where, "hidden", has_hidden, MAX_WIDTH * has_hidden)
    return BranchDesign(kind, kernel, hidden)
