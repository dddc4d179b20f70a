"""What each candidate operation adds to the size of the network that will be trained."""

from dataclasses import dataclass, replace
from functools import cache, lru_cache

import torch
from torch import Tensor, nn

from bayesnas.graph.cost import count_macs, count_params
from bayesnas.models.architecture import Architecture, Layout, Link
from bayesnas.models.cells import FoundNetwork
from bayesnas.models.operations import OPERATIONS, apply


@dataclass(frozen=True)
class LinearCost:
    """A size that is `base` plus the `costs` of the operations that are alive."""

    base: int
    costs: Tensor

    def __call__(self, alive: Tensor) -> int:
        return self.base + int(self.costs[alive[: len(self.costs)]].sum())


@lru_cache(maxsize=8)
def link_costs(links: tuple[Link, ...], layout: Layout) -> dict[str, LinearCost]:
    """Parameters and MACs, with one cost for each link of the normal, then the reduction cell."""
    weightless = tuple(dict.fromkeys(replace(link, operation="max_pool_3x3") for link in links))
    with torch.device("meta"):
        frame = FoundNetwork(Architecture(weightless, weightless, layout))
    outputs: list[torch.Size] = []
    for cell in frame.cells:
        cell.register_forward_hook(lambda cell, inputs, output: outputs.append(output.shape))
    base_macs = count_macs(frame, torch.empty(1, *layout.input_shape, device="meta"))

    costs = torch.zeros(2, len(links), 2, dtype=torch.int64)
    for cell, (_, width, rows, columns) in zip(frame.cells, outputs, strict=True):
        shape = width // len(cell.nodes), rows, columns
        sizes = [_size(link.operation, cell.stride(link), *shape) for link in links]
        costs[int(cell.reduces)] += torch.tensor(sizes)
    params, macs = costs.flatten(0, 1).T
    return {"params": LinearCost(count_params(frame), params), "macs": LinearCost(base_macs, macs)}


@cache
def _size(name: str, stride: int, channels: int, rows: int, columns: int) -> tuple[int, int]:
    """The parameters and MACs of an operation with an output of this shape."""
    with torch.device("meta"):
        operation = _Alone(OPERATIONS[name](channels, stride, True))
        example = torch.empty(1, channels, rows * stride, columns * stride)
    return count_params(operation), count_macs(operation, example)


class _Alone(nn.Module):
    def __init__(self, operation: nn.Module) -> None:
        super().__init__()
        self.operation = operation

    def forward(self, x: Tensor) -> Tensor:
        return apply(self.operation, x)
