"""Scoring a classifier on held-out data."""

import torch
from torch import Tensor, nn

from bayesnas.data.loader import Loader, Loaders
from bayesnas.modules import evaluating


@torch.no_grad()
def probabilities(model: nn.Module, loader: Loader) -> tuple[Tensor, Tensor]:
    """Each sample's class probabilities and its target. A record has the mean of its windows'."""
    with evaluating(model):
        chances = torch.cat([model(inputs).float().softmax(1) for inputs, _ in loader]).cpu()
    targets = loader.split.targets
    if loader.split.records is None:
        return chances, targets
    _, records, windows = loader.split.records.unique(return_inverse=True, return_counts=True)
    sums = chances.new_zeros(len(windows), chances.shape[1]).index_add_(0, records, chances)
    return sums / windows[:, None], torch.empty_like(windows).scatter_(0, records, targets)


def score(model: nn.Module, loader: Loader) -> dict[str, float]:
    """`loss`, `accuracy`, `balanced_accuracy`, and `f1` where the data set is scored by it."""
    chances, targets = probabilities(model, loader)
    guesses = chances.argmax(1)
    right, true, guessed = (
        labels.bincount(minlength=len(loader.dataset.classes)).double()
        for labels in (targets[guesses == targets], targets, guesses)
    )
    scores = {
        "loss": -chances.gather(1, targets[:, None]).clamp(min=1e-30).log().mean(),
        "accuracy": right.sum() / len(targets),
        "balanced_accuracy": (right / true).nanmean(),
    }
    if scored := list(loader.dataset.f1_classes):
        scores["f1"] = (2 * right[scored] / (true[scored] + guessed[scored]).clamp(min=1)).mean()
    return {name: float(value) for name, value in scores.items()}


def held_out_scores(model: nn.Module, loaders: Loaders) -> dict[str, float]:
    """As `result.json` names them: `validation_accuracy`, `test_f1` and so on."""
    return {
        f"{split}_{name}": value
        for split, loader in {"validation": loaders.validation, "test": loaders.test}.items()
        if loader
        for name, value in score(model, loader).items()
    }
