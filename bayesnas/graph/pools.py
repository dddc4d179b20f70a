"""Keep padded average pools off channels-last inputs on CUDA.

There PyTorch's backward pass ignores the padding and returns shifted gradients without an error
(https://github.com/pytorch/pytorch/issues/188344).
"""

import torch
from torch.fx import Graph

aten = torch.ops.aten


def guard_padded_pools(graph: Graph) -> None:
    """Give each padded average pool a channels-first input."""
    for pool in (aten.avg_pool1d.default, aten.avg_pool2d.default):
        for node in graph.find_nodes(op="call_function", target=pool):
            source, padding = node.args[0], node.args[3:4] or (node.kwargs.get("padding", 0),)
            if torch.tensor(padding).any() and source.target is not aten.contiguous.default:
                with graph.inserting_before(node):
                    dense = graph.call_function(aten.contiguous.default, (source,))
                dense.meta = dict(source.meta)
                node.update_arg(0, dense)
