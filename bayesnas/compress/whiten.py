"""Steps that move a layer about equally in every direction that its gradient has.

A few directions dominate a layer's gradient, and they limit SGD's learning rate. A network that has
just been cut must repair all the others too, and in few epochs. As in the Muon optimiser,
the rows of the momentum are made orthonormal; here by one Cholesky factor, which is cheaper.
"""

from collections.abc import Iterable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from bayesnas.engine.descent import MakeOptimizer, step_options
from bayesnas.kernels.cpu_products import plain_products
from bayesnas.settings import Training

BLOCK = 32  # rows that are whitened together; the work for each weight grows with it
DAMPING = 3e-5  # a direction with a smaller share of the squared norm is not raised in full
REACH = 12.0  # a run's steps, as a random walk, aim at this times lr times the weight's norm
MOST_GAIN = 4.0  # a step is between 1 and this many times as long as SGD's


def whitened(settings: Training, steps: int, **changed: float) -> MakeOptimizer:
    options: dict[str, Any] = step_options(settings) | changed
    return partial(Whitened, **options, steps=steps)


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
        self._whitening: Whitening | None = None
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
            for dtype in {p.dtype for p in moving}:
                self._step_matrices(
                    [p for p in moving if p.dim() > 1 and p.dtype == dtype], *options
                )

    def _step_vectors(self, vectors: list[Any], lr: float, momentum: float, decay: float) -> None:
        if vectors:
            velocities = [self.state[vector]["momentum_buffer"] for vector in vectors]
            torch._foreach_mul_(velocities, momentum)
            torch._foreach_add_(velocities, [vector.grad for vector in vectors])
            torch._foreach_add_(velocities, vectors, alpha=decay)
            torch._foreach_add_(vectors, velocities, alpha=-lr)

    def _step_matrices(self, weights: list[Any], lr: float, momentum: float, decay: float) -> None:
        """The gradients are overwritten."""
        if not weights:
            return
        velocities = [self.state[weight]["momentum_buffer"] for weight in weights]
        aheads = [weight.grad for weight in weights]
        torch._foreach_mul_(velocities, momentum)
        torch._foreach_add_(velocities, aheads)
        torch._foreach_add_(aheads, velocities, alpha=momentum)  # Nesterov's
        if self._whitening is None or not self._whitening.serves(weights):
            self._whitening = Whitening(weights)
        lengths = torch.stack(torch._foreach_norm(weights)).mul_(self._reach)
        self._whitening.move(weights, aheads, lengths, lr, max(0, 1 - lr * decay / (1 - momentum)))


class Whitening:
    """For weights of given shapes. Each takes two matrix products, and the rest is done at once
    for the Gram matrices of all their blocks, padded to one size.
    """

    def __init__(self, weights: Sequence[Tensor]) -> None:
        self._shapes = _shapes(weights)
        runs = [(place, run) for place, w in enumerate(weights) for run in _blocks(w, w)]
        owners = [place for place, run in runs for _ in run]
        counts, size = [len(run) for _, run in runs], max(run.shape[1] for _, run in runs)
        self._grams, self._inverses = weights[0].new_zeros(2, len(owners), size, size)
        self._corners = [
            [part[:, : run.shape[1], : run.shape[1]] for part in parts]
            for (_, run), *parts in zip(
                runs, self._grams.split(counts), self._inverses.split(counts), strict=True
            )
        ]
        self._identity = torch.eye(size).to(self._grams)
        self._damping = DAMPING * self._identity
        self._owners = torch.tensor(owners, device=self._grams.device)
        # A product with this sums each weight's blocks, in the same order every time.
        self._summing = torch.eye(len(weights)).to(self._grams)[self._owners]

    def serves(self, weights: Sequence[Tensor]) -> bool:
        return _shapes(weights) == self._shapes

    @plain_products()
    def move(
        self,
        weights: Sequence[Tensor],
        slopes: Sequence[Tensor],
        lengths: Tensor,
        lr: float,
        left: float,
    ) -> None:
        """Multiply the weights by `left`, and step against the whitened slopes.

        A slope's own length bounds that of its step, which leaves alone what needs no repair.
        """
        runs = [run for pair in zip(slopes, weights, strict=True) for run in _blocks(*pair)]
        for run, (gram, _) in zip(runs, self._corners, strict=True):
            torch.bmm(run, run.mT, out=gram)
        squares = self._grams.diagonal(0, 1, 2).sum(1)
        divisors = squares.clamp(min=1e-30)[:, None, None]
        roots = torch.linalg.cholesky_ex(self._damping.addcdiv(self._grams, divisors)).L
        inverses = torch.linalg.solve_triangular(roots, self._identity, upper=False)
        # A whitened block's squared norm is its number of rows, less what the damping withholds.
        withheld = torch.linalg.vector_norm(inverses, dim=(1, 2)).square_()
        rows = torch.rsub(withheld, len(self._identity), alpha=DAMPING)
        plain, whitened = (torch.stack([squares, rows]) @ self._summing).clamp_(min=0).sqrt_()
        gains = lengths.clamp(plain, MOST_GAIN * plain).div_(whitened.clamp(min=0.5))
        factors = divisors.rsqrt_().mul_(gains[self._owners][:, None, None])
        torch.mul(inverses, factors, out=self._inverses)
        targets = (run for weight in weights for run in _blocks(weight, weight))
        for target, run, (_, inverse) in zip(targets, runs, self._corners, strict=True):
            target.baddbmm_(inverse, run, beta=left, alpha=-lr)


def _shapes(weights: Sequence[Tensor]) -> list[object]:
    return [(weight.shape, weight.stride()) for weight in weights]


def _blocks(tensor: Tensor, weight: Tensor) -> list[Tensor]:
    """`[blocks, rows, columns]`, and a last block if it is shorter: views of a tensor that is
    laid out as `weight` is. The rows are those of its matrix, or its columns if it has fewer.
    """
    in_memory = tensor.permute(sorted(range(weight.dim()), key=lambda axis: -weight.stride()[axis]))
    matrix = in_memory.flatten(1)
    matrix = matrix.t() if len(matrix) > matrix.shape[1] else matrix
    size = _block_size(len(matrix))
    if not (rest := len(matrix) % size):
        return [matrix.unflatten(0, (-1, size))]
    return [matrix[:-rest].unflatten(0, (-1, size)), matrix[None, -rest:]]


@cache
def _block_size(rows: int) -> int:
    """One that divides the rows saves the products for a shorter block."""
    even = -(-rows // -(-rows // BLOCK))
    return next((size for size in range(even, BLOCK // 2, -1) if rows % size == 0), even)
