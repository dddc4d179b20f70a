"""The order of warm-up, capture and replay, with CUDA's graph imitated on the CPU."""

from contextlib import nullcontext
from unittest import mock

import torch
from torch.testing import assert_close

from bayesnas.engine.replay import WARM_UPS, Replay


def test_every_batch_gets_its_own_loss_and_gradient():
    weight, launched = torch.randn(3, requires_grad=True), []

    def passes(inputs, targets):
        loss = (inputs @ weight - targets).square().mean()
        (weight.grad,) = torch.autograd.grad(loss, weight)
        launched.append((inputs, targets, loss.detach(), weight.grad))
        return loss.detach()

    def replay_the_capture():
        """As a graph does, read and write the very tensors that were captured."""
        inputs, targets, loss, grad = launched[WARM_UPS]
        errors = inputs @ weight.detach() - targets
        loss.copy_(errors.square().mean())
        grad.copy_(2 * errors @ inputs / len(inputs))

    with mock.patch("torch.cuda") as cuda:
        cuda.graph.return_value = cuda.stream.return_value = nullcontext()
        cuda.CUDAGraph().replay = replay_the_capture
        replay = Replay(passes, [weight])
        for size in [8] * 5 + [3, 8, 8]:
            inputs, targets = torch.randn(size, 3), torch.randn(size)
            loss = replay(inputs, targets)
            wanted = (inputs @ weight - targets).square().mean()
            assert_close(loss, wanted)
            assert_close(weight.grad, torch.autograd.grad(wanted, weight)[0])
    assert [len(batch[0]) for batch in launched] == [8] * (WARM_UPS + 1) + [3]
