"""The network that an architecture describes."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from bayesnas.errors import UserError
from bayesnas.models.architecture import Architecture
from bayesnas.models.blocks.design import SPACE
from bayesnas.models.blocks.space import BlockSpace
from bayesnas.models.choice import gating, named_choices
from bayesnas.models.links import Layout
from bayesnas.models.operations import Identity
from bayesnas.models.spaces import SPACES
from bayesnas.models.spaces.base import conv_norm


class FoundNetwork(nn.Module):
    """With an auxiliary head, a training pass on several samples returns that head's logits too.

    The methods after `forward` are those that timm's tools expect.
    """

    def __init__(
        self, architecture: Architecture, *, auxiliary: bool = False, searching: bool = False
    ) -> None:
        super().__init__()
        self.architecture, layout = architecture, architecture.network
        self.body = SPACES[architecture.space].body(architecture.cells, layout, searching=searching)
        self.num_features = self.body.width
        self.reset_classifier(layout.classes)
        self.drop_path, width = 0.0, self.body.auxiliary_width
        if auxiliary and width is None:
            raise UserError(f"Networks of space={architecture.space} have no auxiliary head.")
        self.auxiliary = _auxiliary_head(width, layout.classes) if auxiliary and width else None
        self._choices = [choice for _, choice in named_choices(self)]

    def forward(self, x: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        dropping = self.training and self.drop_path
        with gating(self._choices, self._path_gates(x)) if dropping else nullcontext():
            features, tapped = self.body(x)
        logits = self.forward_head(features)
        # The head's last norm sees one pixel a sample, too few in a batch of one.
        if self.training and self.auxiliary is not None and len(x) > 1:
            return logits, self.auxiliary(tapped)
        return logits

    def forward_features(self, x: Tensor) -> Tensor:
        return self.body(x)[0]

    def forward_head(self, features: Tensor, pre_logits: bool = False) -> Tensor:
        pooled = features.mean((2, 3))
        return pooled if pre_logits else self.classifier(pooled)

    def get_classifier(self) -> nn.Module:
        return self.classifier

    def reset_classifier(self, num_classes: int) -> None:
        self.num_classes = num_classes
        self.classifier = (
            nn.Linear(self.num_features, num_classes) if num_classes else nn.Identity()
        )

    def _path_gates(self, x: Tensor) -> Tensor:
        """Drop-path is a gate for each sample. It spares identities."""
        operations = [op for choice in self._choices for op in choice.candidates.values()]
        keep = torch.tensor(
            [1 if isinstance(op, Identity) else 1 - self.drop_path for op in operations]
        )
        keep = keep.to(x.device, non_blocking=True)
        return keep.expand(len(x), -1).bernoulli() / keep


def space(
    name: str,
    input_shape: Sequence[int],
    classes: int,
    *,
    cells: int | None = None,
    channels: int = 16,
    nodes: int | None = None,
    operations: Sequence[str] | None = None,
    stem: str = "small",
) -> Any:
    """A built-in space, as a network that has every candidate. What is None is the usual.

    The supernet of `blocks` depends on the budget, so that space is only described.
    """
    if name == SPACE:
        if nodes is not None:
            raise UserError("space.nodes is for cells: the blocks form a chain.")
        listed = None if operations is None else tuple(operations)
        return BlockSpace(tuple(input_shape), classes, len(input_shape) == 1, cells, listed)
    if name not in SPACES:
        raise UserError(f"space={name} is unknown: use one of {', '.join([*SPACES, SPACE])}.")
    rules = SPACES[name]
    layout = Layout(tuple(input_shape), classes, cells or rules.supernet_cells, channels, stem)
    operations = rules.operations if operations is None else operations
    dense = rules.dense(layout, nodes or rules.nodes, operations)
    return FoundNetwork(Architecture(dense, layout, name), searching=True)


def _auxiliary_head(inputs: int, classes: int) -> nn.Module:
    return nn.Sequential(
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(2),
        conv_norm(inputs, 128, 1, 1, 0),
        nn.ReLU(),
        conv_norm(128, 768, 2, 1, 0),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(768, classes),
    )
