"""The losses, each a mean over samples and outputs, so that one learning rate suits any shape."""

from torch import Tensor
from torch.nn import functional


def loss_of(name: str, outputs: Tensor, targets: Tensor, smoothing: float = 0.0) -> Tensor:
    outputs = outputs.float()
    if name == "cross_entropy":
        return functional.cross_entropy(outputs, targets, label_smoothing=smoothing)
    targets = targets.to(outputs.dtype).view_as(outputs)
    if name == "mse":
        return functional.mse_loss(outputs, targets) / 2
    return functional.binary_cross_entropy_with_logits(outputs, targets)


def accuracy_of(name: str, outputs: Tensor, targets: Tensor) -> Tensor | None:
    """The share of labels that are right, if the loss has labels."""
    if name == "cross_entropy":
        labels = targets.argmax(1) if targets.is_floating_point() else targets
        return (outputs.argmax(1) == labels).float().mean()
    if name == "bce":
        return ((outputs > 0) == (targets.view_as(outputs) > 0.5)).float().mean()
    return None
