"""How long to train when no number of epochs is given."""

from math import ceil

MOST_STEPS = 5000
SPARE_MACS = 2e12  # forward, for making up the least steps: a few minutes on one core


def usual_epochs(epochs: int, least_steps: int, batches: int, macs_a_batch: float) -> int:
    """More than `epochs` on little data, as far as that is cheap, and fewer on much."""
    least = min(least_steps, SPARE_MACS / max(macs_a_batch, 1))
    return max(ceil(least / batches), min(epochs, MOST_STEPS // batches), 1)
