"""Small float64 networks, which between them use each way in which a parameter meets the data."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.parametrizations import spectral_norm, weight_norm

from bayesnas.curvature import Gate
from bayesnas.curvature.factored import FactoredWalk
from bayesnas.curvature.tape import Tape
from bayesnas.task import Batch, Task


class Net(nn.Module):
    """`Net(lambda m, x: m.layer(x) * m.scale, layer=nn.Linear(2, 2), scale=(2,))`"""

    def __init__(self, function: Callable, **parts: nn.Module | tuple[int, ...]) -> None:
        super().__init__()
        self.function = function
        for name, part in parts.items():
            is_shape = isinstance(part, tuple)
            setattr(self, name, nn.Parameter(torch.empty(part)) if is_shape else part)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.function(self, inputs)


def randomised(model: nn.Module, *shape: int) -> tuple[nn.Module, Tensor]:
    """The model with no weight or statistic left at 0 or 1, and five inputs of `shape`."""
    generator = torch.Generator().manual_seed(0)
    model = model.double().eval()
    for name, value in model.state_dict().items():
        if name.endswith("running_var"):
            value.uniform_(0.5, 2, generator=generator)
        elif value.is_floating_point():
            value.normal_(0, 0.5, generator=generator)
    return model, torch.randn(5, *shape, generator=generator, dtype=torch.float64)


def takes_the_batch_at_once(model: nn.Module, inputs: Tensor) -> bool:
    tape = Tape(model, Task(), Batch.of(inputs), dict(model.named_parameters()))
    return FactoredWalk(tape, None).separates_samples


def chain(*layers: nn.Module, features: int) -> nn.Module:
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(features, 3))


def _supernet(m: Net, x: Tensor) -> Tensor:
    gates = m.operations() * m.edges()[..., None]
    x = m.stem(x)
    for cell in range(2):
        branches = [
            F.max_pool2d(x, 3, 1, 1),
            F.avg_pool2d(x, 3, 1, 1, count_include_pad=False),
            m.separable(x),
        ]
        x = sum(gates[:, cell][:, i].view(-1, 1, 1, 1) * y for i, y in enumerate(branches))
    shifted = F.pad(x, (0, 1, 0, 1))[:, :, 1:, 1:]
    return m.head(torch.cat([x, shifted * m.channels()], 1).mean((2, 3)))


def _residual(m: Net, x: Tensor) -> Tensor:
    x = m.stem(x).relu_()
    y = m.norm(m.conv(x))
    y += x
    y = F.hardswish(y, inplace=True)
    y = y * m.excite(y.mean((2, 3))).sigmoid_()[:, :, None, None]
    return m.head(F.adaptive_avg_pool2d(y, 1).view(len(x), -1))


def _write_through_view(m: Net, x: Tensor) -> Tensor:
    y = m.norm(m.conv(x))
    y[:, :1] *= m.scale
    y[:, 1].relu_()
    return m.head(y.flatten(1))


def _transformer(m: Net, x: Tensor) -> Tensor:
    x = torch.cat([m.token.expand(len(x), -1, -1), m.embed(x)], 1) + m.position
    y = m.norm(x)
    x = x + m.attention(y, y, y, need_weights=False)[0]
    heads = x.unflatten(2, (2, 2)).transpose(1, 2)
    bias = m.table[torch.arange(16).view(4, 4) % 3]
    x = F.scaled_dot_product_attention(heads, heads, heads, bias).transpose(1, 2).flatten(2)
    return m.head(x[:, 0] @ m.projection)


def _products(m: Net, x: Tensor) -> Tensor:
    y = torch.addmm(m.bias, x.flatten(0, 1), m.weight, beta=2, alpha=-3).view(len(x), 3, 4)
    return m.head(torch.einsum("bik,bjk->bij", y, y.tanh()).flatten(1))


def _tied() -> nn.Module:
    first, second = nn.Linear(4, 4), nn.Linear(4, 4)
    second.weight = first.weight
    return chain(first, nn.Tanh(), second, nn.GELU(), first, features=4)


def _standardised_weights(m: Net, x: Tensor) -> Tensor:
    weight = F.batch_norm(m.weight.view(1, 3, -1), None, None, m.gain, training=True)
    return F.conv2d(x, weight.view_as(m.weight)).amax((2, 3))


_MODELS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "conv2d": (
        lambda: chain(
            nn.Conv2d(2, 4, (3, 2), (2, 1), (2, 0), (2, 1), groups=2),
            nn.PReLU(4),
            nn.Conv2d(4, 2, (2, 3), padding="same", bias=False),
            nn.GroupNorm(1, 2),
            nn.Conv2d(2, 2, 3, 2, 2, 2, padding_mode="reflect"),
            features=8,
        ),
        (2, 5, 4),
    ),
    "conv1d": (
        lambda: chain(
            nn.Conv1d(2, 4, 3, 2, 1),
            nn.BatchNorm1d(4),
            nn.ReLU(inplace=True),
            nn.Conv1d(4, 4, 2, padding="same", dilation=3, groups=4),
            nn.InstanceNorm1d(4, affine=True),
            nn.Dropout(),
            nn.MaxPool1d(2),
            nn.RMSNorm(2),
            features=8,
        ),
        (2, 9),
    ),
    "supernet": (
        lambda: Net(
            _supernet,
            operations=Gate(2, 3),
            edges=Gate((2,)),
            channels=Gate(2, 1, 1),
            unused=Gate(),
            stem=nn.Conv2d(1, 2, 3),
            separable=nn.Sequential(
                nn.ReLU(),
                nn.Conv2d(2, 2, 3, padding=1, groups=2, bias=False),
                nn.Conv2d(2, 2, 1, bias=False),
                nn.BatchNorm2d(2, affine=False),
            ),
            head=nn.Linear(4, 3),
        ),
        (1, 5, 6),
    ),
    "residual, in place": (
        lambda: Net(
            _residual,
            stem=nn.Conv2d(1, 3, 1),
            conv=nn.Conv2d(3, 3, 3, padding=1),
            norm=nn.BatchNorm2d(3),
            excite=nn.Linear(3, 3),
            head=nn.Linear(3, 4),
        ),
        (1, 4, 3),
    ),
    "write through a view": (
        lambda: Net(
            _write_through_view,
            conv=nn.Conv2d(1, 3, 2),
            norm=nn.BatchNorm2d(3),
            scale=(),
            head=nn.Linear(12, 3),
        ),
        (1, 3, 3),
    ),
    "transformer": (
        lambda: Net(
            _transformer,
            embed=nn.Linear(2, 4),
            token=(1, 1, 4),
            position=(1, 4, 4),
            norm=nn.LayerNorm(4),
            attention=nn.MultiheadAttention(4, 2, batch_first=True),
            table=(3,),
            projection=(4, 4),
            head=nn.Linear(4, 3),
        ),
        (3, 2),
    ),
    "products": (
        lambda: Net(_products, bias=(4,), weight=(2, 4), head=nn.Linear(9, 3)),
        (3, 2),
    ),
    "a weight in an einsum": (
        lambda: Net(lambda m, x: torch.einsum("bti,ci->bc", x, m.weight), weight=(3, 2)),
        (3, 2),
    ),
    "volumes": (
        lambda: chain(
            nn.Conv3d(1, 2, 2),
            nn.BatchNorm3d(2),
            nn.Upsample(scale_factor=1.5, mode="trilinear"),
            nn.AvgPool3d(2, 1),
            nn.ConvTranspose3d(2, 1, 1),
            features=8,
        ),
        (1, 3, 3, 3),
    ),
    "tied weights": (_tied, (4,)),
    "normalised weights": (
        lambda: nn.Sequential(
            weight_norm(nn.Linear(4, 3)), nn.Tanh(), spectral_norm(nn.Linear(3, 3))
        ),
        (4,),
    ),
    "computed weights": (
        lambda: Net(_standardised_weights, weight=(3, 2, 2, 2), gain=(3,)),
        (2, 3, 3),
    ),
    "frames folded into the batch": (
        lambda: Net(
            lambda m, x: m.conv(x.view(-1, 1, 3, 3)).view(len(x), 2, 3).tanh().sum(1),
            conv=nn.Conv2d(1, 3, 3),
        ),
        (2, 3, 3),
    ),
    "a class for each position": (
        lambda: nn.Sequential(nn.ConvTranspose1d(2, 2, 2), nn.SiLU(), nn.Conv1d(2, 3, 2)),
        (2, 2),
    ),
}


def _build(name: str) -> tuple[nn.Module, Tensor]:
    build, shape = _MODELS[name]
    return randomised(build(), *shape)


NETWORKS = {name: partial(_build, name) for name in _MODELS}
