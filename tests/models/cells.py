import torch

from bayesnas.engine.hardware import Hardware
from bayesnas.models.architecture import Architecture
from bayesnas.models.links import Link
from bayesnas.search.pipeline import Search

SEP, DIL, MAX, SKIP = "sep_conv_3x3", "dil_conv_3x3", "max_pool_3x3", "skip_connect"


def two_to_a_node(*pairs):
    return tuple(Link(name, source, 2 + i // 2) for i, (name, source) in enumerate(pairs))


def darts_v2(layout):
    normal = (SEP, 0), (SEP, 1), (SEP, 0), (SEP, 1), (SEP, 1), (SKIP, 0), (SKIP, 0), (DIL, 2)
    reduction = (MAX, 0), (MAX, 1), (SKIP, 2), (MAX, 1), (MAX, 0), (SKIP, 2), (SKIP, 2), (MAX, 1)
    cells = {"normal": two_to_a_node(*normal), "reduction": two_to_a_node(*reduction)}
    return Architecture(cells, layout)


def prepared(supernet, settings):
    """A search that is never trained."""
    inputs = torch.zeros(2, *supernet.architecture.network.input_shape)
    return Search(supernet, [(inputs, torch.zeros(2).long())], settings, Hardware(settings))
