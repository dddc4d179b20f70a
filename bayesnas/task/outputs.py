"""Find the predictions and the loss in what a model returns."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from bayesnas.errors import UserError
from bayesnas.task.batch import Batch, tensors_in

MAIN_NAMES = ("logits", "out")  # Hugging Face's and torchvision's


def main_output(outputs: Any, batch: Batch) -> Tensor:
    """The tensor itself, the one of a usual name, or else the first with a row for each sample."""
    if isinstance(outputs, Mapping):
        outputs = next((outputs[name] for name in MAIN_NAMES if name in outputs), outputs)
    return _predictions(outputs, batch)[0]


def all_outputs(outputs: Any, batch: Batch) -> Tensor:
    """Side by side, with zeros at padding."""
    found = _predictions(outputs, batch)
    if len(found) == 1:
        return found[0]
    masks = [positions(batch.attended, tensor) for tensor in found]
    found = [x if mask is None else x * mask for x, mask in zip(found, masks, strict=True)]
    return torch.cat([tensor.reshape(len(tensor), -1) for tensor in found], 1)


def positions(mask: Tensor | None, outputs: Tensor) -> Tensor | None:
    """`mask`, `[samples, positions]`, shaped to broadcast against outputs for those positions."""
    if mask is None or outputs.dim() < 3 or outputs.shape[:2] != mask.shape:
        return None
    return mask.view(*mask.shape, *[1] * (outputs.dim() - 2))


def own_loss(outputs: Any) -> Tensor | None:
    """A scalar, an entry called `loss`, the sum of a detector's losses, or a tuple's one scalar."""
    if isinstance(outputs, Mapping) and isinstance(outputs.get("loss"), Tensor):
        return outputs["loss"].mean()
    tensors = [tensor for tensor in tensors_in(outputs) if tensor.is_floating_point()]
    scalars = [tensor for tensor in tensors if not tensor.dim()]
    return torch.stack(scalars).sum() if len(scalars) in (1, len(tensors)) and scalars else None


def _predictions(outputs: Any, batch: Batch) -> list[Tensor]:
    rows = (batch.samples,)
    found = [x for x in tensors_in(outputs) if x.is_floating_point() and x.shape[:1] == rows]
    if not found:
        raise UserError(f"it returns no tensor with a row for each of the {rows[0]} samples")
    return found
