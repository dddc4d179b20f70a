"""Running a given model on some training samples, before anything trains."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from bayesnas.data.dataset import Dataset, Split
from bayesnas.data.loader import Loader
from bayesnas.errors import UserError
from bayesnas.modules import evaluating
from bayesnas.task import Batch
from bayesnas.task.outputs import main_output

SAMPLES = 256


@dataclass(frozen=True)
class Probe:
    """The training samples of a `Dataset` are shuffled, so the first few stand for all."""

    dataset: Dataset
    batch_size: int
    device: torch.device

    def scaled(self, mean: Tensor, std: Tensor) -> "Probe":
        return replace(self, dataset=replace(self.dataset, mean=mean, std=std))

    def first(self, count: int = SAMPLES) -> Split:
        train = self.dataset.train
        return train.subset(torch.arange(min(count, len(train.targets))))

    def balanced(self, count: int = SAMPLES) -> Split:
        """One of each class, then a second of each, and so on."""
        targets = self.dataset.train.targets
        by_class, sizes = targets.argsort(stable=True), targets.bincount()
        turns = torch.empty_like(targets)
        turns[by_class] = torch.arange(len(targets)) - (sizes.cumsum(0) - sizes)[targets[by_class]]
        return self.dataset.train.subset(turns.argsort(stable=True)[:count])

    def logits(self, model: nn.Module, split: Split) -> Tensor:
        """The outputs, with the classes or the values on axis 1."""
        return torch.cat(list(self._outputs(model, split)))

    def _outputs(self, model: nn.Module, split: Split) -> Iterator[Tensor]:
        for inputs, _ in Loader(self.dataset, split, self.batch_size, self.device):
            try:
                with evaluating(model), torch.no_grad():
                    outputs = model(inputs.contiguous())
            except (RuntimeError, ValueError, AssertionError) as error:
                if "memory" in (cause := str(error).strip().partition("\n")[0]):
                    raise
                raise UserError(
                    f"The model does not fit inputs of shape {tuple(inputs.shape)}: {cause}"
                ) from error
            yield self._checked(outputs, inputs).float().cpu()

    def _checked(self, outputs: object, inputs: Tensor) -> Tensor:
        try:
            main = main_output(outputs, Batch((inputs,)))
        except UserError as error:
            raise UserError(f"The model gives no predictions: {error}.") from error
        if self.dataset.predicts in ("values", "labels"):
            return main.reshape(len(main), -1)
        sides = inputs.shape[2:] if self.dataset.predicts == "masks" else ()
        if main.ndim < 2 or main.shape[2:] != sides:
            wanted = ", ".join(["batch", "classes", *map(str, sides)])
            raise UserError(f"The model must return shape [{wanted}], not {list(main.shape)}.")
        return main


@dataclass(frozen=True)
class Hits:
    """The accuracy averaged over classes, and what any guess that ignores the inputs expects."""

    accuracy: float
    chance: float
    error: float  # the standard deviation of such a guess's accuracy
    samples: int

    @staticmethod
    def of(logits: Tensor, targets: Tensor) -> "Hits":
        _, classes, sizes = targets.unique(return_inverse=True, return_counts=True)
        right = classes.bincount((logits.argmax(1) == targets).double()) / sizes
        chance = 1 / logits.shape[1]
        error = math.sqrt(chance * (1 - chance) * float((1 / sizes).sum())) / len(sizes)
        return Hits(float(right.mean()), chance, error, len(targets))

    def __str__(self) -> str:
        return (
            f"its accuracy is {self.accuracy:.1%} on {self.samples} training samples, averaged "
            f"over classes, where chance is {self.chance:.1%}"
        )

    @property
    def beat_chance(self) -> bool:
        """By two standard errors or, on samples too few for that, by half the way to 1."""
        return self.accuracy > self.chance + min(2 * self.error, (1 - self.chance) / 2)
