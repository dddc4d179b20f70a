"""The posterior of a finished run, and its scores beside those of the point predictions."""

from dataclasses import replace

import torch
from torch import nn

from bayesnas.data.dataset import Split
from bayesnas.data.loader import Loader, Loaders
from bayesnas.runs.execute import Result
from bayesnas.runs.folder import RunFolder
from bayesnas.uncertainty import stored
from bayesnas.uncertainty.fit import laplace
from bayesnas.uncertainty.posterior import Posterior
from bayesnas.uncertainty.predictions import Classes

DRAWS = 16
LEAST_SAMPLES, MOST_SAMPLES = 32, 5000  # to tune on
OTHER_SPLITS = 4  # the curvature and the scores are cheap, so they get this many times more
PASSES_A_SAMPLE = 250  # forward, for all of that
# The cost is counted and not timed, so that the same run gives the same figures.
SHARE_OF_TRAINING, FREE_MACS = 0.05, 2e11


def calibrate(
    model: nn.Module,
    loaders: Loaders,
    folder: RunFolder,
    macs: int,
    epochs: int,
    samples: int | None = None,
) -> Result:
    """Write the posterior, and return what `result.json` says of it."""
    training = len(loaders.train.targets)
    if samples == 0:
        return {}
    if loaders.validation is None:
        return {"no_calibration": "there are no validation data to tune the posterior on"}
    if samples is None:
        passes = max(SHARE_OF_TRAINING * 3 * epochs * training, FREE_MACS / max(macs, 1))
        samples = min(int(passes / PASSES_A_SAMPLE), MOST_SAMPLES)
        if samples < min(LEAST_SAMPLES, len(loaders.validation.targets)):
            return {"no_calibration": "it would cost too much beside so short a run"}

    def some(split: Split, count: int) -> Loader:
        order = torch.randperm(len(split.targets), generator=torch.Generator().manual_seed(0))
        part, like = split.subset(order[:count].sort().values), loaders.train
        return Loader(like.dataset, part, like.batch_size // like.ranks, like.targets.device)

    validation = some(loaders.validation.split, samples)
    scored = some((loaders.test or loaders.validation).split, OTHER_SPLITS * samples)
    batches = some(loaders.train.split, OTHER_SPLITS * samples)
    # Kronecker factors would make the file several times as large as the network.
    posterior = laplace(
        model, batches, validation, covariance="diagonal", draws=DRAWS, training_samples=training
    )
    figures = {
        "scale": posterior.scale,
        "draws": posterior.draws,
        "tuned_on": len(validation.targets),
        "split": "test" if loaders.test else "validation",
        "samples": len(scored.targets),
        "point": _figures(replace(posterior, scale=0.0), scored),
        "posterior": _figures(posterior, scored),
    }
    folder.write(stored.FILE, stored.encode(posterior))
    return {"calibration": figures}


def _figures(posterior: Posterior, batches: Loader) -> Result:
    found, targets, _ = posterior.held_out(batches)
    assert isinstance(found, Classes)
    bins = zip(("count", "confidence", "accuracy"), found.reliability(targets), strict=True)
    return {**found.scores(targets), "bins": {name: values.tolist() for name, values in bins}}
