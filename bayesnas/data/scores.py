"""Scoring a network on held-out data."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from bayesnas.data import metrics
from bayesnas.data.dataset import Dataset, Split
from bayesnas.data.loader import Loader, Loaders
from bayesnas.data.text_loader import TextLoader
from bayesnas.modules import evaluating
from bayesnas.task import Batch
from bayesnas.task.outputs import main_output

InOrder = Loader | TextLoader


def in_order(dataset: Dataset, split: Split, batch_size: int, device: torch.device) -> InOrder:
    """The loader's own `split` has the order of its samples."""
    return (TextLoader if dataset.corpus else Loader)(dataset, split, batch_size, device)


def as_call(inputs: Tensor | dict[str, Tensor]) -> Batch:
    return Batch((), inputs) if isinstance(inputs, dict) else Batch((inputs,))


@torch.no_grad()
def outputs_and_targets(model: nn.Module, loader: InOrder) -> Iterator[tuple[Tensor, Tensor]]:
    with evaluating(model):
        for inputs, targets in loader:
            call = as_call(inputs)
            yield main_output(call.run(model), call).float(), targets


def predictions(model: nn.Module, loader: InOrder) -> Tensor:
    """A row for each sample, on the CPU: logits, or values in the unit of the targets."""
    outputs = torch.cat([x.reshape(len(x), -1) for x, _ in outputs_and_targets(model, loader)])
    mean, std = loader.dataset.target_scale or (0, 1)
    return outputs.cpu() * std + mean


def probabilities(model: nn.Module, loader: InOrder) -> tuple[Tensor, Tensor]:
    """Each sample's class probabilities and its target. A record has the mean of its windows'."""
    chances, targets = predictions(model, loader).softmax(1), loader.split.targets
    if loader.split.records is None:
        return chances, targets
    _, records, windows = loader.split.records.unique(return_inverse=True, return_counts=True)
    sums = chances.new_zeros(len(windows), chances.shape[1]).index_add_(0, records, chances)
    return sums / windows[:, None], torch.empty_like(windows).scatter_(0, records, targets)


def score(model: nn.Module, loader: InOrder) -> dict[str, float]:
    """Those that suit what the network predicts. `metrics.MAIN` names the one that decides."""
    dataset = loader.dataset
    match dataset.predicts:
        case "masks":
            scores = metrics.mask_scores(outputs_and_targets(model, loader), len(dataset.classes))
        case "tokens":
            scores = metrics.token_scores(outputs_and_targets(model, loader))
        case "values":
            scores = metrics.value_scores(predictions(model, loader), loader.split.targets)
        case "labels":
            scores = metrics.label_scores(predictions(model, loader), loader.split.targets)
        case _:
            scores = metrics.class_scores(*probabilities(model, loader), dataset.f1_classes)
    return {name: float(value) for name, value in scores.items()}


def held_out_scores(model: nn.Module, loaders: Loaders) -> dict[str, float]:
    """As `result.json` names them: `validation_accuracy`, `test_f1` and so on."""
    return {
        f"{split}_{name}": value
        for split, loader in {"validation": loaders.validation, "test": loaders.test}.items()
        if loader
        for name, value in score(model, loader).items()
    }
