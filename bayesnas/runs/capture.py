"""Capture a model with `torch.export`, for a file that runs without its class."""

import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from bayesnas.errors import UserError, first_line
from bayesnas.modules import evaluating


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


def capture(model: nn.Module, example: Tensor) -> ExportedProgram:
    """`model` in eval mode, for any batch size. The program shares the model's tensors."""
    example = example[:1].repeat_interleave(2, dim=0)  # export specialises on a size of 1
    try:
        with evaluating(model), _quiet():
            shapes = ({0: torch.export.Dim.DYNAMIC},)
            return torch.export.export(model, (example,), dynamic_shapes=shapes)
    except Exception as error:
        raise UserError(
            f"torch.export cannot capture {type(model).__name__} on inputs of shape "
            f"{tuple(example.shape)}: {first_line(error)}"
        ) from error
