"""The fused curvature rules beside their plain forms, for checking and timing."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from bayesnas.kernels import curvature
from bayesnas.kernels.curvature import Geometry

Run = Callable[[], Tensor]
Case = tuple[str, Run, Run, Run]


class Layer(NamedTuple):
    """Shapes are channels, height and width; `weight` is outputs, height and width."""

    inputs: tuple[int, int, int]
    weight: tuple[int, int, int]
    geometry: Geometry = Geometry()


LAYERS = {
    "3x3": Layer((64, 32, 32), (64, 3, 3), Geometry(padding=(1, 1))),
    "3x3 stride 2": Layer((128, 16, 16), (256, 3, 3), Geometry((2, 2), (1, 1))),
    "depthwise 5x5 dilated": Layer((64, 32, 32), (64, 5, 5), Geometry((1, 1), (4, 4), (2, 2), 64)),
    "1-D": Layer((64, 1, 1000), (64, 1, 15), Geometry(padding=(0, 7))),
    "fc": Layer((768, 197, 1), (768, 1, 1)),
}
SMALL_LAYERS = {
    "3x3 stride 2": Layer((8, 6, 6), (16, 3, 3), Geometry((2, 2), (1, 1))),
    "depthwise 3x3 dilated": Layer((4, 5, 5), (4, 3, 3), Geometry((1, 1), (2, 2), (2, 2), 4)),
    "fc": Layer((20, 3, 1), (10, 1, 1)),
}


def operands(
    layer: Layer, samples: int, dtype: torch.dtype, device: torch.device | str
) -> tuple[Tensor, Tensor, Tensor]:
    """A random signal in the layer's outputs, its inputs and its weight, channels last."""
    random = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    outputs, *taps = layer.weight
    inputs = random(samples, *layer.inputs)
    weight = random(outputs, layer.inputs[0] // layer.geometry.groups, *taps)
    size = functional.conv2d(inputs[:1], weight, None, *layer.geometry).shape[1:]
    place = partial(Tensor.to, device=device, dtype=dtype, memory_format=torch.channels_last)
    return place(random(samples, *size)), place(inputs), weight.to(device, dtype)


def layer_cases(v: Tensor, inputs: Tensor, weight: Tensor, geometry: Geometry) -> Iterator[Case]:
    h = v.square()
    yield _case("input_curvature", h, inputs, weight, geometry, True)
    yield _case("weight_curvature", h, inputs, weight, geometry)
    yield _case("squared_gradients", v, inputs, weight, geometry)


def cases(device: torch.device | str, small: bool) -> Iterator[Case]:
    """Each rule's name, and its fused, plain and float64 forms. `small` suits the interpreter."""
    samples = 2 if small else 64
    layers = SMALL_LAYERS if small else LAYERS
    for dtype in (torch.float32, torch.bfloat16):
        precision = str(dtype).removeprefix("torch.")
        for name, layer in layers.items():
            tensors = operands(layer, samples, dtype, device)
            for rule, *runs in layer_cases(*tensors, layer.geometry):
                yield (f"{rule}, {name}, {precision}", runs[0], runs[1], runs[2])
        v, _, _ = operands(next(iter(layers.values())), 4 * samples, dtype, device)
        for name, shape in {"scalar": (1, 1, 1, 1), "per channel": (v.shape[1], 1, 1)}.items():
            rule, *runs = _case("gate_reduction", v.abs(), v, shape)
            yield (f"{rule}, {name}, {precision}", runs[0], runs[1], runs[2])


def _case(rule: str, *args: Any) -> Case:
    fused, plain = getattr(curvature, rule), getattr(curvature, f"plain_{rule}")

    def reference() -> Tensor:
        return plain(*(arg.double() if isinstance(arg, Tensor) else arg for arg in args))

    return rule, partial(fused, *args), partial(plain, *args), reference
