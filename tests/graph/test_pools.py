import torch
from torch import nn

from bayesnas.runs.capture import capture
from bayesnas.graph.pools import guard_padded_pools


def test_only_padded_average_pools_get_a_channels_first_input():
    model = nn.Sequential(nn.AvgPool2d(3, 1, 1), nn.MaxPool2d(3, 1, 1), nn.AvgPool2d(2))
    x = torch.randn(2, 3, 6, 6).contiguous(memory_format=torch.channels_last)
    module = capture(model, x).module()
    for _ in range(2):
        guard_padded_pools(module.graph)
    module.recompile()
    (guard,) = module.graph.find_nodes(op="call_function", target=torch.ops.aten.contiguous.default)
    assert [user.args[3] for user in guard.users] == [[1, 1]]
    torch.testing.assert_close(module(x), model(x))
