"""Multinomial logistic regression, in which some classes' rows are given and stay as they are."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

# Of the Gaussian prior on the weights, for features of unit mean variance; the strongest first.
PRECISIONS = (100.0, 10.0, 1.0, 0.1)
FOLDS = 5
MOST_ITERATIONS = 500


class HeadRows(NamedTuple):
    """A linear head. Those rows that are not `free` are given."""

    weight: Tensor
    bias: Tensor | None
    free: Tensor


def fit_rows(features: Tensor, targets: Tensor, rows: HeadRows) -> HeadRows:
    """Fit the free rows to convergence, under the prior that best predicts a fifth of the data."""
    order = targets.argsort(stable=True)  # so that each class gives its fifth
    held = torch.zeros_like(targets, dtype=torch.bool).index_fill_(0, order[::FOLDS], True)

    def held_out_loss(precision: float) -> float:
        weight, bias, _ = _fitted(features[~held], targets[~held], rows, precision)
        logits = functional.linear(features[held], weight, bias)
        return float(functional.cross_entropy(logits, targets[held]))

    return _fitted(features, targets, rows, min(PRECISIONS, key=held_out_loss))


def _fitted(features: Tensor, targets: Tensor, rows: HeadRows, precision: float) -> HeadRows:
    free, has_bias = rows.free, rows.bias is not None
    centre = features.mean(0) * has_bias
    scale = (features - centre).square().mean().sqrt().clamp(min=1e-30)
    scaled = (features - centre) / scale
    given = functional.linear(features, rows.weight, rows.bias).masked_fill(free, 0)
    # New rows start level with the given ones, whose logits have an arbitrary offset.
    level = given.sum(1).mean() / (~free).sum().clamp(min=1) * has_bias
    weight = torch.zeros_like(rows.weight, requires_grad=True)
    bias = weight.new_zeros(len(free), requires_grad=True)
    solver = torch.optim.LBFGS(
        [weight, bias], max_iter=MOST_ITERATIONS, history_size=20, line_search_fn="strong_wolfe"
    )

    def objective() -> Tensor:
        solver.zero_grad()
        logits = functional.linear(scaled, weight, bias * has_bias + level).where(free, given)
        # The slight prior on the bias keeps it finite for a class without samples.
        prior = precision * weight.square().sum() + 0.01 * bias.square().sum()
        loss = functional.cross_entropy(logits, targets) + prior / (2 * len(targets))
        loss.backward()
        return loss.detach()

    solver.step(objective)
    found = weight.detach() / scale
    offsets = bias.detach() + level - found @ centre
    return HeadRows(
        found.where(free[:, None], rows.weight),
        None if rows.bias is None else offsets.where(free, rows.bias),
        free,
    )
