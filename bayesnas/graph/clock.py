"""Clocks that count a device's own work."""

import time
from collections.abc import Callable

import torch

Clock = Callable[[], float]  # in seconds
CYCLES_A_SECOND = 2e9  # about the fastest that a GPU runs


def clock_of(device: torch.device, lead: float) -> Clock:
    """Between two readings, the host may take `lead` seconds to issue the work."""
    return _GpuClock(device, lead) if device.type == "cuda" else time.perf_counter


class _GpuClock:
    """Launching a small kernel takes longer than running it, whatever its width. So each reading
    sets the GPU spinning until the host has queued all that follows, and counts from there.
    """

    def __init__(self, device: torch.device, lead: float) -> None:
        self._device, self._cycles, self._seconds = device, round(lead * CYCLES_A_SECOND), 0.0
        self._start: torch.cuda.Event | None = None

    def __call__(self) -> float:
        with torch.cuda.device(self._device):
            if self._start is not None:
                end = _recorded()
                end.synchronize()
                self._seconds += self._start.elapsed_time(end) / 1000
            torch.cuda._sleep(self._cycles)
            self._start = _recorded()
        return self._seconds


def _recorded() -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event
