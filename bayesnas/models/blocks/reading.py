"""What is left of a supernet that has been cut, as a design and as a network of its own."""

from dataclasses import replace
from typing import Any

import torch

from bayesnas.models.blocks.design import WITH_HIDDEN, BlockArchitecture
from bayesnas.models.blocks.network import BlockBranch, BlockNetwork


def design_of(cut: BlockNetwork) -> BlockArchitecture:
    blocks, dense = [], cut.architecture
    for design, block in zip(dense.blocks, cut.blocks, strict=True):
        branches: Any = block
        pairs = zip(design.branches, branches, strict=True)
        if left := [(own, module) for own, module in pairs if isinstance(module, BlockBranch)]:
            found = tuple(
                replace(own, hidden=len(module.layers[0].weight) * (own.kind in WITH_HIDDEN))
                for own, module in left
            )
            width = len(left[0][1].layers[-1].weight)
            blocks.append(replace(design, branches=found, width=width))
    select = getattr(_branches(cut)[0].layers[0], "select", None)
    return replace(
        dense,
        blocks=tuple(blocks),
        hidden=0 if cut.hidden is None else len(cut.hidden.weight),
        columns=None if select is None else tuple(select.index.tolist()),
    )


def rebuilt(cut: BlockNetwork) -> BlockNetwork:
    """It computes the same if the constants that stand for removed branches are zero."""
    with torch.random.fork_rng([]):
        network = BlockNetwork(design_of(cut)).to(cut.classifier.weight.device)
    pairs: Any = [(network.hidden, cut.hidden), (network.classifier, cut.classifier)]
    for new, old in [*zip(_branches(network), _branches(cut), strict=True), *pairs]:
        if new is not None:
            new.load_state_dict({k: x for k, x in old.state_dict().items() if ".select." not in k})
    network.unit = cut.unit
    network.fold_unit()
    return network.eval()


def _branches(network: BlockNetwork) -> list[BlockBranch]:
    return [module for module in network.modules() if isinstance(module, BlockBranch)]
