"""Free-run simulation of many networks at once, and its derivative in their weights."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from bayesnas.identify.dynamics.steppers import Affine, Stepper


@dataclass
class Simulator:
    """Inputs are `[networks, runs, lags + steps, signals]`, and `start` has each run's first `lags`
    outputs. After those a network reads its own outputs, which are held within `limits`.

    The regressors at time `t` are `u[t - lags], ..., u[t]`, then `y[t - lags], ..., y[t - 1]`.
    """

    stepper: Stepper
    lags: int
    limits: tuple[Tensor, Tensor]

    def __call__(self, weights: Tensor, inputs: Tensor, start: Tensor) -> Tensor:
        """The outputs after the start, `[networks, runs, steps, outputs]`."""
        return torch.stack([output for output, *_ in self._run(weights, inputs, start)], 2)

    def with_jacobian(
        self, weights: Tensor, inputs: Tensor, start: Tensor, chosen: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The outputs, and their derivatives in the weights `chosen`, `[networks, count]`.

        Backpropagation would take a pass for each output. Here all steps are differentiated at
        once, and the chain rule then runs forwards in time.
        """
        history = zip(*self._run(weights, inputs, start), strict=True)
        outputs, regressors, memories = (torch.stack(values, 2) for values in history)
        networks, runs, steps, width = outputs.shape
        by_state, by_unit, read = self._slopes(weights, regressors, memories)
        past = self.lags * width
        chosen = chosen[:, None, None, None]
        reads, writes = self.stepper.links[:, chosen]
        read = read[:, :, :, None].take_along_dim(reads, -1)
        slopes = outputs.new_zeros(networks, runs, past + steps * width, chosen.shape[-1])
        memory = slopes.new_zeros(networks, runs, self.stepper.memory, chosen.shape[-1])
        for step in range(steps):
            now, then = by_state[:, :, step], step * width
            units = by_unit[:, :, step]
            new = units.gather(-1, writes[:, 0].expand(*units.shape[:-1], -1)) * read[:, :, step]
            new += now[..., :past] @ slopes[:, :, then : then + past]
            if self.stepper.memory:
                new += now[..., past:] @ memory
            slopes[:, :, then + past : then + past + width] = new[:, :, :width]
            memory = new[:, :, width:]
        return outputs, slopes[:, :, past:].unflatten(2, (steps, width))

    def step(self, affine: Affine, regressors: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        output, memory = self.stepper(affine, regressors, memory)
        return output.clamp(*self.limits), memory

    def _run(self, weights: Tensor, inputs: Tensor, start: Tensor) -> Iterator[tuple[Tensor, ...]]:
        """Each step's output, and the regressors and memory that it came from."""
        affine, recent = self.stepper.affine(weights), start.flatten(2)
        memory = start.new_zeros(*start.shape[:2], self.stepper.memory)
        for lagged in inputs.unfold(2, self.lags + 1, 1).mT.flatten(3).unbind(2):
            regressors = torch.cat([lagged, recent], -1)
            output, following = self.step(affine, regressors, memory)
            yield output, regressors, memory
            recent, memory = torch.cat([recent[..., output.shape[-1] :], output], -1), following

    @torch.enable_grad()
    def _slopes(
        self, weights: Tensor, regressors: Tensor, memory: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Of each step's output and memory: the derivatives in the past outputs and memory, those
        in the layers' results, and what the layers read.
        """
        shape, layer = regressors.shape[1:3], self.stepper.affine(weights)
        state = [x.flatten(1, 2).requires_grad_() for x in (regressors, memory)]
        read, results = [], []

        def recording(index: int, x: Tensor) -> Tensor:
            read.append(functional.pad(x.detach(), (0, 1), value=1))
            results.append(layer(index, x))
            return results[-1]

        output, memory = self.step(recording, *state)
        both = torch.cat([output, memory], -1)
        seeds = torch.eye(both.shape[-1]).to(both)[:, None, None].expand(-1, *both.shape)
        by_regressor, by_memory, *by_result = torch.autograd.grad(
            both, [*state, *results], seeds, is_grads_batched=True
        )
        by_past = by_regressor[..., -self.lags * output.shape[-1] :]
        by_state, by_unit = (
            torch.cat(parts, -1).movedim(0, 2).unflatten(1, shape)
            for parts in ([by_past, by_memory], by_result)
        )
        return by_state, by_unit, torch.cat(read, -1).unflatten(1, shape)
