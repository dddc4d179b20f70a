"""Run a check in a process where the stand-in is the only GPU.

    on_stand_in(check, case)  # `check` is defined at a module's top level

Triton is taken to be unusable there, except under `counted_kernels`.
"""

from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import cache
from multiprocessing import get_context
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves

from bayesnas.engine.trainer import Trainer
from tests.devices import stand_in

GPU = f"{stand_in.NAME}:0"


def on_stand_in(check, *args):
    return _worker().submit(check, *args).result()


@cache
def _worker():
    return ProcessPoolExecutor(1, get_context("spawn"), initializer=become_a_gpu_machine)


def become_a_gpu_machine():
    device = stand_in.install()
    for name, result in {
        "torch.cuda.device_count": 1,
        "bayesnas.engine.hardware._working_gpu": device,
        "bayesnas.engine.hardware._has_bfloat16": True,
        "bayesnas.kernels.backend._can_launch": False,
    }.items():
        mock.patch(name, lambda *_, result=result: result).start()


@contextmanager
def steps_that_never_wait():
    """Watches whole steps, with their data and their penalty, from each stretch's second on.

    Reading the figures for the log is no part of a step, and a library's model is not ours to mend.
    """
    train, waits, steps = Trainer.train, Counter(), []

    def watched(trainer, until=None, after_step=None):
        seen = []

        def note():
            if after_step:
                after_step()
            seen.append(counts.waits.copy())

        with stand_in.counting() as counts:
            train(trainer, until, note)
        if len(seen) > 1:
            steps.append(len(seen) - 1)
            waits.update(seen[-1] - seen[0])

    with (
        mock.patch.object(Trainer, "train", watched),
        mock.patch("bayesnas.engine.trainer.LOG_EVERY", 10**9),
    ):
        yield
    assert steps, "no step was watched"
    ours = {line: count for line, count in waits.items() if "/transformers/" not in line}
    assert not ours, f"in {sum(steps)} steps, the host waited at {ours}"


@contextmanager
def counted_kernels():
    """Triton's launches are counted but not run. Gives the variants that it would compile."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime import JITFunction, driver

    variants, run = set(), JITFunction.run

    def launch(kernel, *values, **options):
        assert all(x.is_cuda for x in tree_leaves(values) if torch.is_tensor(x)), kernel
        stand_in.note_launch(kernel.__name__)
        run(kernel, *values, **options)

    def instead_of_compiling(*, key, fn, **_):
        variants.add((fn.name, key))
        return True

    card = mock.Mock(get_current_device=int, get_current_stream=int)
    card.get_current_target = lambda: GPUTarget("cuda", 90, 32)
    driver.set_active(card)
    triton.knobs.runtime.jit_cache_hook = instead_of_compiling
    with (
        mock.patch.object(JITFunction, "run", launch),
        mock.patch("bayesnas.kernels.backend._can_launch", lambda index: True),
    ):
        yield variants
