"""The scores of each kind of prediction, from a network's outputs and their targets."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from bayesnas.errors import UserError

Pairs = Iterable[tuple[Tensor, Tensor]]  # outputs and targets, a batch at a time
Named = dict[str, Tensor]


class Measure(NamedTuple):
    """How a score is shown."""

    name: str
    form: str


MEASURES = {
    "accuracy": Measure("accuracy", ".2%"),
    "mean_iou": Measure("mean IoU", ".4f"),
    "pixel_accuracy": Measure("pixel accuracy", ".2%"),
    "r2": Measure("R²", ".4f"),
    "rmse": Measure("RMSE", ".4g"),
    "average_precision": Measure("mean average precision", ".4f"),
    "perplexity": Measure("perplexity", ".2f"),
    "balanced_accuracy": Measure("accuracy, mean over classes", ".2%"),
    "f1": Measure("F1", ".3f"),
}
# The score that decides, for each thing that a network predicts.
MAIN = {
    "class": "accuracy",
    "masks": "mean_iou",
    "values": "r2",
    "labels": "average_precision",
    "tokens": "perplexity",
}


def class_scores(chances: Tensor, targets: Tensor, f1_classes: Sequence[int]) -> Named:
    guesses = chances.argmax(1)
    right, true, guessed = (
        labels.bincount(minlength=chances.shape[1]).double()
        for labels in (targets[guesses == targets], targets, guesses)
    )
    scores = {
        "loss": -chances.gather(1, targets[:, None]).clamp(min=1e-30).log().mean(),
        "accuracy": right.sum() / len(targets),
        "balanced_accuracy": (right / true).nanmean(),
    }
    if scored := list(f1_classes):
        scores["f1"] = (2 * right[scored] / (true[scored] + guessed[scored]).clamp(min=1)).mean()
    return scores


def value_scores(outputs: Tensor, targets: Tensor) -> Named:
    """R² is the mean over the outputs."""
    from sklearn.metrics import r2_score

    errors = outputs.double() - targets
    defined = len(targets) > 1 and errors.isfinite().all()
    r2 = r2_score(targets.double().numpy(), outputs.double().numpy()) if defined else torch.nan
    return {
        "r2": torch.tensor(r2),
        "rmse": errors.square().mean().sqrt(),
        "mae": errors.abs().mean(),
    }


def label_scores(logits: Tensor, targets: Tensor) -> Named:
    """The average precision is the mean over the labels that occur; F1 pools all labels."""
    from sklearn.metrics import average_precision_score

    precisions = [
        average_precision_score(true.numpy(), ranked.nan_to_num().double().numpy())
        for true, ranked in zip(targets.t(), logits.t(), strict=True)
        if true.any()
    ]
    guesses = logits > 0
    return {
        "loss": functional.binary_cross_entropy_with_logits(logits, targets),
        "average_precision": torch.tensor(precisions).mean(),
        "f1": 2 * (guesses * targets).sum() / (guesses.sum() + targets.sum()).clamp(min=1),
    }


def class_logits(outputs: Tensor) -> Tensor:
    """A single logit is that of class 1 against class 0."""
    return torch.cat([torch.zeros_like(outputs), outputs], 1) if outputs.shape[1] == 1 else outputs


def mask_scores(pairs: Pairs, classes: int) -> Named:
    """Over all pixels that have a label. A class that is neither there nor guessed is left out."""
    counts = torch.zeros(classes**2, dtype=torch.float64)
    for outputs, masks in pairs:
        both = classes * masks.long() + class_logits(outputs).max(1).indices
        counts += both[masks < classes].bincount(minlength=classes**2).cpu()
    if not counts.any():
        raise UserError("The held-out masks have no pixel that counts.")
    counts = counts.view(classes, classes)
    shared = counts.diag()
    return {
        "mean_iou": (shared / (counts.sum(0) + counts.sum(1) - shared)).nanmean(),
        "pixel_accuracy": shared.sum() / counts.sum(),
    }


def token_scores(pairs: Pairs) -> Named:
    """Each position predicts the next token. Windows are equally long, so they count alike."""
    losses = [
        functional.cross_entropy(own[:-1], tokens[1:]).double().cpu()
        for logits, windows in pairs
        for own, tokens in zip(logits, windows, strict=True)
    ]
    loss = torch.stack(losses).mean()
    return {"loss": loss, "perplexity": loss.exp()}
