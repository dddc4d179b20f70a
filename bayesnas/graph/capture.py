"""Capture a model as a graph of ATen operators."""

import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from bayesnas.errors import UserError


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Put `model` in eval mode, then give every submodule its own mode back."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training


@contextmanager
def _quiet() -> Iterator[None]:
    """A failing export prints its partial graph, which would bury the one line that matters."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with redirect_stderr(io.StringIO()), warnings.catch_warnings():
            # PyTorch's own recurrent layers set these.
            warnings.filterwarnings("ignore", "The tensor attributes .*_flat_weights")
            yield
    finally:
        logging.disable(before)


def capture(
    model: nn.Module, example: Tensor, *, any_batch: bool = False, training: bool = False
) -> ExportedProgram:
    """Export `model`, in eval mode unless `training` is set.

    The program shares the model's tensors. It is fixed to the example's batch size unless
    `any_batch` is set.
    """
    shapes = None
    if any_batch:
        # Export specialises on a size of 1.
        example = example[:1].repeat_interleave(2, dim=0)
        shapes = ({0: torch.export.Dim.DYNAMIC},)
    try:
        with evaluating(model), _quiet():
            model.train(training)
            return torch.export.export(model, (example,), dynamic_shapes=shapes)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise UserError(
            f"torch.export cannot capture {type(model).__name__} on inputs of shape "
            f"{tuple(example.shape)}: {cause}"
        ) from error
