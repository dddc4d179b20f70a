"""Give each tensor the share of the learning rate that it can bear.

A step of `lr * g` lowers the loss by about `lr * |g|^2`. If that is a large part of the loss, the
step overshoots. The ratio does not depend on the scale of inputs, weights or targets, so one bound
on it serves any model.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from bayesnas.engine.descent import Descent
from bayesnas.engine.observer import State

TENSOR_SHARE, MODEL_SHARE = 0.1, 0.3  # of the loss, that one step of a trained model may remove
MEMORY = 0.95
LARGE_WEIGHTS = 4.0  # a matrix whose rows are longer than this gets longer steps to match


class StepGuard:
    """Scales gradients before `descents` step, and decays the matrices at `decay` times their rate.

    Norms, biases and scalars are not decayed: nothing could make up for a shrinking temperature.
    """

    def __init__(
        self, descents: Sequence[Descent], decay: float, loss_scale: float, boldness: float
    ) -> None:
        """`loss_scale` brings the loss to the units that the learning rates are meant for.

        `boldness` multiplies the bounds.
        """
        self._descents, self._decay, self._loss_scale = descents, decay, loss_scale
        self._places = [(descent, name) for descent in descents for name in descent.named]
        weights = [descent.named[name].detach() for descent, name in self._places]
        self._zero = weights[0].new_zeros(())
        self._rates = self._zero.new_tensor(
            [descent.peak / boldness for descent, _ in self._places]
        )
        self._gains = torch.stack([_gain(weight) for weight in weights])
        self._squares, self._loss = torch.zeros_like(self._gains), self._zero.clone()

    @torch.no_grad()
    def apply(self, loss: Tensor, clip: float, step: int) -> Tensor:
        """Returns the gradient's length, which is then at most `clip`."""
        weights = self._weights()
        grads = [self._zero if w.grad is None else w.grad for w in weights]
        squares = torch.stack(torch._foreach_norm(grads)).mul_(self._loss_scale).square_()
        loss = loss.abs().to(self._loss) * self._loss_scale
        news = torch.rsub(self._loss.sign(), 1, alpha=MEMORY)  # all of it, at first
        self._squares = self._squares.lerp(squares, news.to(squares))
        self._loss = self._loss.lerp(loss, news)
        usual = self._loss.clamp(min=torch.finfo(squares.dtype).tiny)
        ratios = (self._squares / usual).maximum(squares / loss.maximum(usual))
        shares = self._rates * self._gains * ratios
        together = _excess(shares.clamp(max=TENSOR_SHARE).sum(), MODEL_SHARE)
        excess = _excess(shares, TENSOR_SHARE).mul_(together)
        factors = self._gains / excess
        length = factors.to(squares).dot(squares).sqrt()
        factors.div_(_excess(length, clip)).mul_(self._loss_scale)
        present = [place for place, grad in enumerate(grads) if grad is not self._zero]
        _multiply(grads, factors, present)
        if self._decay:
            rate = self._decay * self._descents[0].lr(step)
            left = torch.rsub(excess.reciprocal(), 1, alpha=rate).clamp_(min=0)
            _multiply(weights, left, [place for place in present if grads[place].dim() > 1])
        return length

    @torch.no_grad()
    def rescale(self, weight: Tensor, ratio: float) -> None:
        """Multiply a weight, and its steps to match, so that it learns as it would have."""
        weight.mul_(ratio)
        self._gains[[x is weight for x in self._weights()]] *= ratio**2

    def _weights(self) -> list[Tensor]:
        """Those that a cut has removed are forgotten."""
        left = [place for place, (d, name) in enumerate(self._places) if name in d.named]
        if len(left) < len(self._places):
            self._places = [self._places[place] for place in left]
            self._rates, self._gains = self._rates[left], self._gains[left]
            self._squares = self._squares[left]
        return [descent.named[name] for descent, name in self._places]

    def state_dict(self) -> State:
        self._weights()
        return {"gains": self._gains, "squares": self._squares, "loss": self._loss}

    def load_state_dict(self, state: State, /) -> None:
        self._gains, self._squares, self._loss = (
            state[name].to(self._zero) for name in ("gains", "squares", "loss")
        )


def _excess(values: Tensor, bound: float) -> Tensor:
    """What they must be divided by to stay within `bound`."""
    return (values / bound).clamp_(min=1)


def _multiply(tensors: Sequence[Tensor], factors: Tensor, places: Sequence[int]) -> None:
    """Indexing by a list would copy it to a GPU, and wait for that."""
    if places:
        each = factors.unbind()
        torch._foreach_mul_([tensors[p] for p in places], [each[p] for p in places])


def _gain(weight: Tensor) -> Tensor:
    """Weights that are `k` times as large have gradients `k` times as small."""
    if weight.dim() < 2 or not weight.numel():
        return weight.new_ones(())
    return (weight.square().sum() / len(weight) / LARGE_WEIGHTS**2).clamp(min=1)
