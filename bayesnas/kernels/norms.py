"""Batch norm's per-channel arithmetic, for several norms at once. `None` is the identity."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class Normalisers(NamedTuple):
    """The maps `y -> (y - mean) * scale + bias`; each field is `[norm, channel]`."""

    mean: Tensor
    inverse_std: Tensor
    scale: Tensor
    bias: Tensor
    share: Tensor  # one over the values in a batch statistic; zero if the statistics are fixed

    @property
    def shift(self) -> Tensor:
        return torch.addcmul(self.bias, self.mean, self.scale, value=-1)

    def backward(self, dots: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """From `[norm, 2, channel]` sums of `grad` and `grad * (y - mean)`, return the
        gradients of the weights and biases, and the line in `y` that the statistics add.
        """
        total, products = dots.unbind(1)
        weight_grad = products * self.inverse_std
        step = -self.scale * self.share
        slope = step * weight_grad * self.inverse_std
        offset = torch.addcmul(step * total, slope, self.mean, value=-1)
        return weight_grad, total, torch.stack([slope, offset], dim=1)


def uses_batch(norm: nn.BatchNorm2d | None) -> bool:
    return norm is not None and (norm.training or not norm.track_running_stats)


def normalisers(
    norms: Sequence[nn.BatchNorm2d | None], moments: Sequence[Tensor], like: Tensor
) -> Normalisers:
    """Do what calling each norm on a tensor shaped `like` would, short of normalising it.

    `moments` holds each image's mean and variance, `[batch, 2, channel]`, for the norms that
    use the batch's statistics.
    """
    count = like.numel() // like.shape[1]
    zeros = like.new_zeros(like.shape[1], dtype=torch.float32)
    ones = zeros + 1
    measured = iter(_measure([norm for norm in norms if norm and uses_batch(norm)], moments, count))
    rows: list[Tensor] = []
    for norm in norms:
        if norm is None:
            rows += [zeros, ones, ones, zeros, zeros]
            continue
        if uses_batch(norm):
            mean, variance = next(measured)
            share = ones
        else:
            (mean, variance, _), share = running(norm), zeros
        weight, bias = (norm.weight, norm.bias) if norm.affine else (ones, zeros)
        rows += [mean, variance + norm.eps, weight, bias, share]
    mean, variance, weight, bias, share = torch.stack(rows).view(len(norms), 5, -1).unbind(1)
    inverse_std = variance.rsqrt()
    return Normalisers(mean.contiguous(), inverse_std, weight * inverse_std, bias, share / count)


def running(norm: Any) -> tuple[Tensor, Tensor, Tensor]:
    return norm.running_mean, norm.running_var, norm.num_batches_tracked


def check_count(count: int) -> None:
    if count < 2:
        raise ValueError("Batch norm needs more than one value per channel to train")


def track(measured: Iterable[tuple[Any, ...]]) -> None:
    """Move each norm's running statistics to the mean and unbiased variance that follow it."""
    stored, fresh, rates, counters = [], [], [], []
    for norm, *statistics in measured:
        if norm.track_running_stats:
            *tracked, seen = running(norm)
            stored += tracked
            fresh += statistics
            rates += [1 / (int(seen) + 1) if norm.momentum is None else norm.momentum] * 2
            counters.append(seen)
    if stored:
        torch._foreach_lerp_(stored, fresh, rates)
        torch._foreach_add_(counters, 1)


def _measure(
    norms: Sequence[nn.BatchNorm2d], moments: Sequence[Tensor], count: int
) -> list[tuple[Tensor, Tensor]]:
    """Pool the images' moments into the batch's, and move the running statistics to them."""
    if not norms:
        return []
    check_count(count)
    means, variances = torch.stack(list(moments)).unbind(2)
    mean = means.mean(1)
    variance = ((means - mean[:, None]).square_() + variances).mean(1)
    unbiased = variance * (count / (count - 1))
    track(zip(norms, mean.unbind(), unbiased.unbind(), strict=True))
    return list(zip(mean.unbind(), variance.unbind(), strict=True))
