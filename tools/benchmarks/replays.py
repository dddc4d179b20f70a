"""A search's steps as CUDA graphs, beside the same steps launched one by one and the plain ones."""

import copy

import torch

from bayesnas.settings import Training
from tools.benchmarks import steps
from tools.benchmarks.gated_training import gated_trainer
from tools.benchmarks.timing import now, relative_error

DEFAULT_SEARCH = steps.SUPERNETS["standard"]._replace(batch=64)
WARM, TIMED = 4, 20
LEAST_SPEED, TOLERANCE = 5, 0.05


def trained(model, batch, settings, replays):
    """How the first steps moved the weights, and the seconds of a later one."""
    model, device = copy.deepcopy(model), settings.device
    batches = [batch] * (WARM + TIMED)
    trainer = gated_trainer(model, batches, settings, replays)
    before = [weight.detach().clone() for weight in model.parameters()]
    trainer.train(WARM)
    moves = [new.detach() - old for new, old in zip(model.parameters(), before, strict=True)]
    start = now(device)
    trainer.train()
    return moves, (now(device) - start) / TIMED


def run(device, case=DEFAULT_SEARCH):
    """A step that waits for the host cannot be captured, and so fails here."""
    torch.backends.cudnn.allow_tf32 = False
    supernet, *batch = steps.setup(case, device)
    plain = steps.plain_copy(case, supernet)[0]
    for precision in ("32", "auto"):
        settings = Training(epochs=1, lr=1e-3, device=device, precision=precision)
        _, theirs = trained(plain, batch, settings, False)
        (wanted, eager), (moves, ours) = (
            trained(supernet, batch, settings, r) for r in (False, True)
        )
        error = relative_error(moves, wanted)
        row = {"precision": precision, "ms": 1e3 * ours, "speed/plain": theirs / ours}
        row |= {"speed/without graphs": eager / ours, "error": error}
        fast = device == "cpu" or theirs / ours >= LEAST_SPEED
        yield row | {"ok": fast and (precision != "32" or error <= TOLERANCE)}
