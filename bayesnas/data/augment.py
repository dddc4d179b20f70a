"""Augmentation of whole batches, with PyTorch's global random numbers."""

import torch
from torch import Tensor
from torch.nn import functional


def shift_and_flip(images: Tensor, shift: int, flip: bool) -> Tensor:
    """Move each channels-last image by up to `shift` pixels over black, and mirror half."""
    count, height, width, channels = images.shape
    device = images.device
    top, left = torch.randint(2 * shift + 1, (2, count, 1), device=device)
    sources = torch.arange(count, device=device)[:, None]
    if flip:
        mirrored = torch.rand(count, 1, device=device) >= 0.5
        images = torch.cat([images, images.flip(2)])
        sources, left = sources + count * mirrored, left.where(~mirrored, 2 * shift - left)
    padded = functional.pad(images, (0, 0, shift, shift, shift, shift))
    rows = sources * padded.shape[1] + top + torch.arange(height, device=device)
    # Copying whole rows is several times faster than copying pixels.
    lines = padded.flatten().unfold(0, width * channels, channels)
    starts = rows * padded.shape[2] + left
    return lines.index_select(0, starts.flatten()).view(count, height, width, channels)


def cut_out(x: Tensor, size: int) -> Tensor:
    """Zero a square in each image, in place. It may hang over the border."""
    outside = []
    for length in x.shape[2:]:
        first = torch.randint(length, (len(x), 1), device=x.device) - size // 2
        offsets = torch.arange(length, device=x.device) - first
        outside.append(((offsets < 0) | (offsets >= size)).to(x.dtype))
    columns = outside[1].repeat_interleave(x.shape[1], dim=1)
    kept = torch.maximum(outside[0][:, :, None], columns[:, None])
    return x.mul_(kept.unflatten(2, (-1, x.shape[1])).movedim(3, 1))


def shift_in_time(signals: Tensor, shift: int) -> Tensor:
    """Move each channels-last signal by up to `shift` samples, over zeros."""
    count, length, _ = signals.shape
    starts = torch.randint(2 * shift + 1, (count,), device=signals.device)
    windows = functional.pad(signals, (0, 0, shift, shift)).unfold(1, length, 1)
    return windows[torch.arange(count, device=signals.device), starts].movedim(1, 2)
