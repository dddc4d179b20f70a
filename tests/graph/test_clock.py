from unittest import mock

import pytest
import torch

from bayesnas.graph.clock import CYCLES_A_SECOND, clock_of

LAUNCH = 1e-5


class Queue:
    """A GPU runs each kernel once the host has launched it and the last one has ended."""

    host = device = 0.0

    def launch(self, seconds):
        self.host += LAUNCH
        self.device = max(self.device, self.host) + seconds

    def event(self, enable_timing):
        def record():
            self.launch(0)
            event.time = self.device

        event = mock.Mock(record=record, elapsed_time=lambda end: 1000 * (end.time - event.time))
        event.synchronize = lambda: setattr(self, "host", max(self.host, event.time))
        return event


def test_a_gpus_clock_sees_the_width_of_kernels_that_are_shorter_than_their_launch():
    queue = Queue()
    with mock.patch("torch.cuda") as cuda:
        cuda.Event, cuda._sleep = queue.event, lambda cycles: queue.launch(cycles / CYCLES_A_SECOND)
        now = clock_of(torch.device("cuda:0"), lead=150 * LAUNCH)
        for kernel in (4e-6, 2e-6):
            start = now()
            for _ in range(100):
                queue.launch(kernel)
            assert now() - start == pytest.approx(100 * kernel)
    assert callable(torch.cuda._sleep)
