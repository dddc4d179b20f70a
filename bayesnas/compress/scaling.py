"""Finding the scaling of the inputs that given weights were trained with."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from bayesnas.compress.probe import SAMPLES, Probe
from bayesnas.data.dataset import Dataset
from bayesnas.data.load import as_moment, in_memory
from bayesnas.data.metrics import class_logits
from bayesnas.data.samples import as_floats, moments
from bayesnas.task.likelihoods import VOID

IMAGENET = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
# Inputs that are too large can leave every guess right. This makes their huge logits costly.
SMOOTHING = 0.02
MASKS = 24  # in place of `SAMPLES`, as each has many pixels


class Scaling(NamedTuple):
    """Values become `(values - mean) / std`. The name is for the summary."""

    name: str
    mean: Tensor
    std: Tensor


def fitting_scaling(model: nn.Module, probe: Probe, usual: Scaling) -> Scaling:
    """The common scaling that does best on training samples; `usual`, unless that is clearly worse.

    Accuracy decides, and the loss decides among those that are within its standard error.
    """
    dataset, options = probe.dataset, [usual]
    samples = in_memory(probe.first(MASKS if dataset.predicts == "masks" else SAMPLES))
    for option in _common(dataset):
        if not any(_same(option, other) for other in options):
            options.append(option)
    outputs = (probe.scaled(mean, std).logits(model, samples) for _, mean, std in options)
    if dataset.predicts != "class":
        return options[_clearly_least([_errors(x, samples.targets, dataset) for x in outputs])]
    logits = list(outputs)
    targets, count = samples.targets, len(samples.targets)
    accuracy = torch.stack([(x.argmax(1) == targets).double().mean() for x in logits])
    losses = torch.stack(
        [
            functional.cross_entropy(x, targets, reduction="none", label_smoothing=SMOOTHING)
            for x in logits
        ]
    ).nan_to_num(torch.inf)
    top = accuracy.max()
    close = accuracy >= top - (top * (1 - top) / count).sqrt()
    best = int(losses.mean(1).where(close, torch.inf).argmin())
    gain = losses[0] - losses[best]
    # Smoothing alone would favour any scaling that makes a confident model less so.
    plain = [functional.cross_entropy(logits[index], targets) for index in (0, best)]
    clearly = gain.mean() > 2 * gain.std() / count**0.5 and plain[1] < plain[0]
    return options[best] if clearly or not close[0] else usual


def target_scale(dataset: Dataset) -> tuple[Tensor, Tensor]:
    """The mean and the deviation of each value that is to be predicted."""
    return moments(dataset.train.targets)


def gives_standardised(model: nn.Module, probe: Probe) -> bool:
    """Whether given weights were trained on standardised targets."""
    samples = probe.first()
    plain, scaled = _value_errors(probe.logits(model, samples), samples.targets, probe.dataset)
    return bool(scaled.mean() < plain.mean() / 2)


def pretrained_scaling(probe: Probe, usual: Scaling) -> Scaling:
    """Pretrained weights expect pixels from 0 to 1, but arrays of floats may hold any range."""
    if probe.dataset.values == "pixels":
        return usual
    least, most = _extremes(probe.dataset)
    if least.min() < 0 or most.max() > 255:
        return _standardised(probe.dataset)
    if most.max() <= 1:
        return usual
    return Scaling(f"divided by 255, then {usual.name}", 255 * usual.mean, 255 * usual.std)


def _errors(outputs: Tensor, targets: Tensor, dataset: Dataset) -> Tensor:
    """Of each sample. A loss on masks would favour whatever makes a confident model less so."""
    if dataset.predicts == "masks":
        wrong = (class_logits(outputs).max(1).indices != targets) & (targets != VOID)
        return wrong.flatten(1).float().mean(1)
    if dataset.predicts == "labels":
        losses = functional.binary_cross_entropy_with_logits(outputs, targets, reduction="none")
        return losses.mean(1)
    return min(_value_errors(outputs, targets, dataset), key=lambda errors: float(errors.mean()))


def _value_errors(outputs: Tensor, targets: Tensor, dataset: Dataset) -> list[Tensor]:
    """If the outputs are in the targets' unit, and if they are standardised."""
    mean, std = target_scale(dataset)
    return [((x - targets) / std).square().mean(1) for x in (outputs, outputs * std + mean)]


def _clearly_least(errors: list[Tensor]) -> int:
    """0, unless another has errors that are lower by two standard errors."""
    means = torch.stack(errors).mean(1).nan_to_num(torch.inf)
    gain = errors[0] - errors[best := int(means.argmin())]
    return 0 if gain.mean() <= 2 * gain.std() / len(gain) ** 0.5 else best


def _common(dataset: Dataset) -> Iterator[Scaling]:
    def scaling(name: str, mean: object, std: object) -> Scaling:
        pair = (as_moment(torch.as_tensor(x).float(), dataset.shape) for x in (mean, std))
        return Scaling(name, *pair)

    pixels, inputs = dataset.values == "pixels", dataset.train.inputs
    yield _standardised(dataset)
    yield scaling("from 0 to 1" if pixels else "as they are", 0, 1)
    if pixels:
        yield scaling("from 0 to 255", 0, 1 / 255)
    least, most = _extremes(dataset)
    span = (most - least).where(most > least, 1)
    if len(dataset.shape) == 1:
        yield scaling("each column from 0 to 1", least, span)
        return
    if len(dataset.shape) == 2 and dataset.shape[0] == 1:  # it may be a table
        yield scaling("each column standardised", *moments(inputs, by_column=True))
        yield scaling("each column from 0 to 1", least.view(1, -1), span.view(1, -1))
    if least.min() < 0 or most.max() > 255:
        return
    white = 1 if pixels or most.max() <= 1 else 255
    yield scaling("from 0 to 1", 0, white)
    yield scaling("from -1 to 1", white / 2, white / 2)
    if dataset.shape[0] == len(IMAGENET[0]):
        yield scaling("standardised as for ImageNet", *white * torch.tensor(IMAGENET))
    if dataset.predicts != "class":  # a stopped classifier's run must choose as it did
        alike = white * torch.tensor(IMAGENET).mean(1)
        yield scaling("standardised as for ImageNet, all channels alike", *alike)


def _standardised(dataset: Dataset) -> Scaling:
    mean, std = (as_moment(moment, dataset.shape) for moment in moments(dataset.train.inputs))
    return Scaling("standardised by the data's mean and deviation", mean, std)


def _extremes(dataset: Dataset) -> tuple[Tensor, Tensor]:
    """Of each value of a sample, over the training samples or, of a stream, the first few."""
    inputs = dataset.train.inputs
    samples = inputs if isinstance(inputs, Tensor) else inputs[:SAMPLES].load()
    return as_floats(samples.amin(0)), as_floats(samples.amax(0))


def _same(first: Scaling, second: Scaling) -> bool:
    return first.mean.equal(second.mean) and first.std.equal(second.std)
