"""A convolution's Kronecker factor, fused and from a matrix of patches, for checking and timing."""

from functools import partial

import torch
from torch.nn import functional

from bayesnas.curvature.gram import Gram
from bayesnas.curvature.kronecker import MOST_ENTRIES
from bayesnas.kernels.patches import Patches

# The images' shape, the groups and the kernel's side.
LAYERS = {
    "7x7 stem": ((4, 3, 112, 112), 1, 7),
    "3x3 of 64": ((16, 64, 32, 32), 1, 3),
    "3x3 of 512": ((128, 512, 8, 8), 1, 3),
    "depthwise 5x5": ((16, 96, 16, 16), 96, 5),
}
SMALL_LAYERS = {"3x3": ((2, 4, 4, 4), 2, 3)}


def patches_of(images, groups, **geometry):
    """All of them. The keywords are `unfold`'s."""
    samples, channels, height, width = images.shape
    numbers = torch.arange(1.0, height * width + 1, device=images.device).view(1, 1, height, width)
    places = functional.unfold(numbers, **geometry)[0].T.long().contiguous() - 1
    pixels = images.movedim(1, 3).reshape(samples, -1, groups, channels // groups).contiguous()
    return Patches(pixels, places, torch.arange(samples * len(places), device=images.device))


def factor(patches, weights, built):
    _, _, groups, channels = patches.pixels.shape
    taps = patches.places.shape[1]
    gram = Gram(weights, groups, channels * taps, MOST_ENTRIES, taps)
    gram.add(patches.matrix() if built else patches, weights)
    return gram.mean, *gram.blocks(centred=True)


def cases(device, small):
    """Each case's name, and its fused, plain and float64 forms."""
    for name, (shape, groups, side) in (SMALL_LAYERS if small else LAYERS).items():
        torch.manual_seed(0)
        images = torch.randn(shape, device=device).relu()
        patches = patches_of(images, groups, kernel_size=side, padding=side // 2)
        weights = torch.rand(len(patches.rows), device=device)
        forms = (weights, False), (weights, True), (weights.double(), True)
        yield f"kronecker, {name}, float32", *(partial(factor, patches, *form) for form in forms)
