"""Steps that move a layer about equally in every direction that its gradient has.

A few directions dominate a layer's gradient, and they limit SGD's learning rate. A network that has
just been cut must repair all the others too, and in few epochs. As in the Muon optimiser,
the rows of the momentum are made orthonormal; here by one Cholesky factor, which is cheaper.
"""

import torch
from torch import Tensor
from torch.nn import functional

BLOCK = 128  # rows that are whitened together; the work for each weight grows with it
DAMPING = 3e-5  # a direction with a smaller share of the squared norm is not raised in full
REACH = 12.0  # a run's steps, as a random walk, aim at this times lr times the weight's norm
MOST_GAIN = 4.0  # a step is between 1 and this many times as long as SGD's


@torch.no_grad()
def step_whitened(optimizer: torch.optim.SGD, steps: int) -> None:
    """Update the first group's matrices and filters, and take their gradients from `optimizer`.

    `steps` is the length of the run.
    """
    group = optimizer.param_groups[0]
    lr, momentum = group["lr"], group["momentum"]
    for weight in group["params"]:
        if weight.dim() < 2 or weight.grad is None or not weight.numel():
            continue
        velocity = optimizer.state[weight]["momentum_buffer"].mul_(momentum).add_(weight.grad)
        ahead = weight.grad.add_(velocity, alpha=momentum).movedim(1, -1)  # Nesterov's
        direction = whitened(ahead.flatten(1)).reshape(ahead.shape).movedim(-1, 1)
        plain = ahead.norm()  # as a bound, it leaves alone what needs no repair
        length = (REACH / steps**0.5 * weight.norm()).clamp(plain, MOST_GAIN * plain)
        weight.mul_(max(0, 1 - lr * group["weight_decay"] / (1 - momentum)))
        weight.addcmul_(direction, length / direction.norm().clamp(min=1e-20), value=-lr)
        weight.grad = None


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
