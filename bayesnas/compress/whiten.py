"""Steps that move a layer about equally in every direction that its gradient has.

A few directions dominate a layer's gradient, and they limit SGD's learning rate. A network that has
just been cut must repair all the others too, and in few epochs. As in the Muon optimiser,
the rows of the momentum are made orthonormal; here by one Cholesky factor, which is cheaper.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

BLOCK = 128  # rows that are whitened together; the work for each weight grows with it
DAMPING = 3e-5  # a direction with a smaller share of the squared norm is not raised in full
REACH = 12.0  # a run's steps, as a random walk, aim at this times lr times the weight's norm
MOST_GAIN = 4.0  # a step is between 1 and this many times as long as SGD's


class Whitened(torch.optim.Optimizer):
    """Whitened steps for matrices and filters, and SGD's for the rest, in a run of `steps`."""

    def __init__(
        self,
        parameters: Iterable[Tensor],
        lr: float,
        momentum: float,
        weight_decay: float,
        steps: int,
    ) -> None:
        super().__init__(parameters, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})
        self._reach = REACH / max(steps, 1) ** 0.5
        for group in self.param_groups:
            for weight in group["params"]:
                self.state[weight]["momentum_buffer"] = torch.zeros_like(weight)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            moving = [p for p in group["params"] if p.grad is not None and p.numel()]
            options = group["lr"], group["momentum"], group["weight_decay"]
            self._step_vectors([p for p in moving if p.dim() < 2], *options)
            for weight in moving:
                if weight.dim() > 1:
                    self._step_matrix(weight, *options)

    def _step_vectors(self, vectors: list[Any], lr: float, momentum: float, decay: float) -> None:
        if vectors:
            velocities = [self.state[vector]["momentum_buffer"] for vector in vectors]
            torch._foreach_mul_(velocities, momentum)
            torch._foreach_add_(velocities, [vector.grad for vector in vectors])
            torch._foreach_add_(velocities, vectors, alpha=decay)
            torch._foreach_add_(vectors, velocities, alpha=-lr)

    def _step_matrix(self, weight: Any, lr: float, momentum: float, decay: float) -> None:
        velocity = self.state[weight]["momentum_buffer"].mul_(momentum).add_(weight.grad)
        ahead = weight.grad.add(velocity, alpha=momentum).movedim(1, -1)  # Nesterov's
        direction = whitened(ahead.flatten(1)).reshape(ahead.shape).movedim(-1, 1)
        plain = ahead.norm()  # as a bound, it leaves alone what needs no repair
        length = (self._reach * weight.norm()).clamp(plain, MOST_GAIN * plain)
        weight.mul_(max(0, 1 - lr * decay / (1 - momentum)))
        weight.addcmul_(direction, length / direction.norm().clamp(min=1e-20), value=-lr)


def whitened(matrix: Tensor) -> Tensor:
    """`matrix` with nearly orthonormal rows in each block; columns, if it has fewer of those."""
    rows, columns = matrix.shape
    if rows > columns:
        return whitened(matrix.t()).t()
    blocks = -(-rows // BLOCK)
    matrix = matrix.to(torch.promote_types(matrix.dtype, torch.float32))
    matrix = functional.pad(matrix, (0, 0, 0, -rows % blocks)).reshape(blocks, -1, columns)
    matrix = matrix / matrix.norm(dim=(1, 2), keepdim=True).clamp(min=1e-15)
    gram = matrix @ matrix.mT
    gram.diagonal(0, 1, 2).add_(DAMPING)
    factor = torch.linalg.cholesky_ex(gram).L
    identity = torch.eye(len(factor[0]), dtype=factor.dtype, device=factor.device)
    inverse = torch.linalg.solve_triangular(factor, identity, upper=False)
    return (inverse @ matrix).flatten(0, 1)[:rows]
