"""Timing and peak memory, on a CPU or a GPU."""

import re
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import torch


def median_seconds(function, device, repeats, warmups=2, calls=1, clock=None):
    """The median time of a call, over `repeats` bursts of `calls` each."""
    times, clock = [], clock if clock and device == "cpu" else partial(now, device)
    for _ in range(warmups + repeats):
        start = clock()
        for _ in range(calls):
            function()
        times.append((clock() - start) / calls)
    return statistics.median(times[warmups:])


def peak_megabytes(device):
    """On a CPU, of the whole process, under Linux."""
    if device == "cuda":
        return torch.cuda.max_memory_allocated() / 1e6
    # `getrusage` would count the peak of the process that started this one.
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024e-6


def in_new_process(function, *arguments):
    """So that one contender's memory does not count against the next."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def relative_error(actual, wanted):
    """The length of the difference over that of `wanted`, for lists of tensors."""
    actual, wanted = (
        torch.cat([x.detach().double().flatten() for x in xs]) for xs in (actual, wanted)
    )
    return float((actual - wanted).norm() / wanted.norm())


def now(device):
    """In seconds, once the device has caught up."""
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


class Stopwatch:
    """`function`, with the `seconds` that its calls have taken."""

    def __init__(self, function, device):
        self.function, self.device, self.seconds = function, device, 0.0

    def __call__(self, *arguments, **keywords):
        start = now(self.device)
        result = self.function(*arguments, **keywords)
        self.seconds += now(self.device) - start
        return result
