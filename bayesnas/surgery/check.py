"""Run a cut network and the masked one in a way that makes them comparable."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bayesnas.devices import forked_randomness
from bayesnas.graph.precision import full_precision
from bayesnas.kernels.substitutes import Substituting
from bayesnas.modules import keeping_modes, start_training
from bayesnas.operators.intercept import changing_outputs
from bayesnas.task import Batch, Task
from bayesnas.task.batch import tensors_in

SAMPLES = 2
# Some models drop out in eval mode too, and no two widths would draw alike.
_NO_DROPOUT = dict.fromkeys(
    ["dropout", "dropout1d", "dropout2d", "dropout3d"], lambda _, x, *a, **k: x
)


class Checker:
    def __init__(self, task: Task, example: Batch) -> None:
        self._task, self._example = task, example.repeated(SAMPLES)

    @torch.no_grad()
    def outputs(
        self, model: nn.Module, run: Callable[..., Any], watched: Iterable[str] = ()
    ) -> dict[str, list[Tensor]]:
        """What `run`, a form of `model`, returns (under ""), and what the `watched` modules do."""
        found: dict[str, list[Tensor]] = {}

        def note(path: str, x: Tensor) -> Tensor:
            found.setdefault(path, []).append(x.clone())
            return x

        batch, present = self._batch(), dict(model.named_modules())
        notes = {path: partial(note, path) for path in watched if path in present}
        with self._repeatable(batch), self._task.steady(model), changing_outputs(model, notes):
            results = tensors_in(self._task.for_loss(batch).run(run))
        return found | {"": [x for x in results if x.is_floating_point()]}

    @torch.no_grad()
    def run_other_modes(self, model: nn.Module) -> None:
        """Only to see them fail. It changes the model's statistics."""
        with self._repeatable(batch := self._batch()), keeping_modes(model):
            if self._task.own and self._task.own.only_in_training:
                self._task.for_inference(batch).run(model.eval())
            start_training(model)
            self._task.run(model, self._batch())

    def _batch(self) -> Batch:
        return self._example.cloned()

    def _repeatable(self, batch: Batch) -> ExitStack:
        device, contexts = batch.inputs()[0].device, ExitStack()
        contexts.enter_context(forked_randomness(device))
        contexts.enter_context(full_precision(device))
        contexts.enter_context(Substituting(_NO_DROPOUT))
        return contexts
