"""Scoring a command's networks on its held-out data, at a cost that suits the run."""

import math
from collections.abc import Callable

import torch
from torch import nn

from bayesnas.data.dataset import Dataset, Split
from bayesnas.data.metrics import MAIN
from bayesnas.data.scores import InOrder, as_call, in_order, score
from bayesnas.graph.cost import count_macs

# The cost is counted and not timed, so that the same run gives the same figures.
COSTLY_MACS, MOST_MACS = 1e11, 5e11  # for one pass over a split
LEAST_SAMPLES, LEAST_WINDOWS = 1000, 64  # a window of text has a target at every token


class HeldOutData:
    """Scoring would be most of a run that does not train. There, a large split is cut to a random
    part, and validation data that are still `costly` are scored only once for each network.
    """

    def __init__(
        self,
        dense: nn.Module,
        dataset: Dataset,
        batch_size: int,
        device: torch.device,
        trains: bool,
    ) -> None:
        self._predicts, self._device, self._batch_size = dataset.predicts, device, batch_size
        macs = 0 if trains or dataset.train.records is not None else _macs(dense, dataset)
        least = LEAST_WINDOWS if dataset.predicts == "tokens" else LEAST_SAMPLES
        most = max(least, int(MOST_MACS / macs)) if macs else None
        splits = {"validation": dataset.validation, "test": dataset.test}
        self.splits = {name: _some(split, most) for name, split in splits.items() if split}
        self.loaders = {name: self.loader(dataset, name) for name in self.splits}
        self.samples = {name: _count(split) for name, split in self.splits.items()}
        self.costly = macs * self.samples.get("validation", 0) > COSTLY_MACS

    def loader(self, dataset: Dataset, name: str) -> InOrder:
        return in_order(dataset, self.splits[name], self._batch_size, self._device)

    def own_score(self) -> Callable[[nn.Module], float] | None:
        """For the pipeline, where its accuracy or loss is not what such data are judged by."""
        if self._predicts in ("class", "tokens") or "validation" not in self.loaders:
            return None
        loader, main = self.loaders["validation"], MAIN[self._predicts]
        return lambda model: score(model.to(self._device), loader)[main]

    def scores(self, model: nn.Module, judged: float | None = None) -> dict[str, float]:
        """As `result.json` names them. `judged` is the pipeline's score of the same network."""
        found: dict[str, float] = {}
        for name, loader in self.loaders.items():
            if name == "validation" and self.costly and judged is not None:
                named = self._named(judged)
            else:
                named = score(model, loader)
            found |= {f"{name}_{key}": value for key, value in named.items()}
        return found

    def _named(self, judged: float) -> dict[str, float]:
        if self._predicts == "tokens":
            return {"loss": -judged, "perplexity": math.exp(-judged)}
        return {MAIN[self._predicts]: judged}


def _macs(model: nn.Module, dataset: Dataset) -> int:
    first = dataset.train.subset(torch.arange(2))
    (call,) = (as_call(x) for x, _ in in_order(dataset, first, 2, torch.device("cpu")))
    return count_macs(model, call.map(torch.Tensor.contiguous))


def _some(split: Split, most: int | None) -> Split:
    if most is None or len(split.targets) <= most:
        return split
    order = torch.randperm(len(split.targets), generator=torch.Generator().manual_seed(0))
    return split.subset(order[:most].sort().values)


def _count(split: Split) -> int:
    return len(split.targets if split.records is None else split.records.unique())
