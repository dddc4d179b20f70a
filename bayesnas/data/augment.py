"""Augmentation of whole batches, with PyTorch's global random numbers."""

import torch
from torch import Tensor
from torch.nn import functional


def shift_and_flip(images: Tensor, shift: int, flip: bool) -> Tensor:
    """Move each channels-last image by up to `shift` pixels over black, and mirror half."""
    count, height, width, channels = images.shape
    device = images.device
    padded = functional.pad(images, (0, 0, shift, shift, shift, shift))
    top, left = torch.randint(2 * shift + 1, (2, count, 1), device=device)
    rows = top + torch.arange(height, device=device)
    columns = left + torch.arange(width, device=device)
    if flip:
        columns = columns.where(torch.rand(count, 1, device=device) < 0.5, columns.flip(1))
    rows = rows + torch.arange(count, device=device)[:, None] * padded.shape[1]
    pixels = rows[:, :, None] * padded.shape[2] + columns[:, None]
    return padded.reshape(-1, channels).index_select(0, pixels.flatten()).view(images.shape)


def cut_out(x: Tensor, size: int) -> Tensor:
    """Zero a square in each image, in place. It may hang over the border."""
    inside = []
    for length in x.shape[2:]:
        first = torch.randint(length, (len(x), 1), device=x.device) - size // 2
        offsets = torch.arange(length, device=x.device) - first
        inside.append((offsets >= 0) & (offsets < size))
    return x.masked_fill_(inside[0][:, None, :, None] & inside[1][:, None, None, :], 0)


def shift_in_time(signals: Tensor, shift: int) -> Tensor:
    """Move each channels-last signal by up to `shift` samples, over zeros."""
    count, length, _ = signals.shape
    starts = torch.randint(2 * shift + 1, (count,), device=signals.device)
    windows = functional.pad(signals, (0, 0, shift, shift)).unfold(1, length, 1)
    return windows[torch.arange(count, device=signals.device), starts].movedim(1, 2)
