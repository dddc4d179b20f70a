import pytest
import torch
from torch import nn
from torch.nn import functional as F

from bayesnas.curvature import hessian_diagonal
from bayesnas.kernels.substitutes import POOLS, Substituting, substitutes_for


def images():
    inputs = torch.randn(2, 8, 9, 10, generator=torch.Generator().manual_seed(0))
    return inputs.contiguous(memory_format=torch.channels_last)


def convolved_sizes(run) -> set[tuple[int, ...]]:
    with torch.profiler.profile(record_shapes=True) as profile:
        run()
    calls = (event for event in profile.events() if event.name == "aten::convolution_backward")
    return {tuple(call.input_shapes[1][2:]) for call in calls}


@pytest.mark.parametrize(
    ("pool", "guarded"),
    [
        (nn.AvgPool2d(3, 1, 1), True),
        (lambda x: F.avg_pool2d(x, 3, padding=(0, 1)), True),
        (lambda x: torch.ops.aten.avg_pool2d.default(x, [3, 3], [1, 1], [1, 1]), True),
        (nn.AvgPool2d(2), False),
        (nn.MaxPool2d(3, 1, 1), False),
    ],
)
def test_only_padded_average_pools_get_a_channels_first_input(pool, guarded):
    with Substituting(POOLS):
        outputs = pool(images())
    assert outputs.is_contiguous() == guarded
    torch.testing.assert_close(outputs, pool(images()))


@pytest.mark.parametrize(
    ("call", "size"),
    [
        (lambda conv, x: conv(x), (5, 4)),
        (lambda conv, x: F.conv2d(x, conv.weight, stride=2), (5, 5)),
        (lambda conv, x: F.conv2d(x, conv.weight, None, 2, "valid"), (5, 5)),
        (lambda conv, x: F.conv2d(x, conv.weight, stride=2, padding=1), (9, 10)),
        (lambda conv, x: F.conv2d(x, conv.weight.repeat(1, 1, 2, 1), stride=2), (9, 10)),
    ],
)
def test_a_strided_pointwise_convolution_never_reaches_onednn_with_its_stride(call, size):
    torch.manual_seed(0)
    conv = nn.Conv2d(8, 5, 1, stride=(2, 3))
    with substitutes_for(conv, autocast=False):
        outputs = call(conv, images())
    assert convolved_sizes(outputs.square().sum().backward) == {size}
    plain = call(conv, images().contiguous())
    (gradient,) = torch.autograd.grad(plain.square().sum(), conv.weight)
    torch.testing.assert_close([outputs, conv.weight.grad], [plain, gradient], rtol=1e-4, atol=1e-4)


def test_nor_does_it_in_a_replay_which_is_always_channels_last():
    model = nn.Sequential(nn.Conv2d(8, 8, 1), nn.Conv2d(8, 1, 1, stride=(2, 3)))
    inputs = images()[:1].contiguous()
    sizes = convolved_sizes(
        lambda: hessian_diagonal(model, [inputs], "mse", parameters=["1.weight"])
    )
    assert sizes == {(5, 4)}


def test_a_model_that_needs_none_runs_without_a_mode():
    assert not isinstance(substitutes_for(nn.Conv2d(2, 2, 3, 2), autocast=True), Substituting)
