"""The curvature kernels against float64: on the CPU, in Triton's interpreter, and compiled."""

from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import Tensor

from bayesnas.curvature import hessian_diagonal
from bayesnas.kernels import curvature
from bayesnas.kernels.backend import uses_triton
from bayesnas.kernels.curvature import Geometry
from tests.curvature.networks import NETWORKS
from tests.kernels.triton_tools import compile_for_gpus, needs_triton, run_interpreted
from tools.benchmarks.curvature import LAYERS as LARGE_LAYERS
from tools.benchmarks.curvature import Layer, cases, layer_cases, operands

LAYERS = {
    "ragged tiles": Layer((70, 3, 2), (67, 1, 2)),
    "strided and dilated": Layer((9, 8, 7), (10, 3, 2), Geometry((2, 3), (3, 1), (2, 1))),
    "pixels that no tap reads": Layer((8, 6, 6), (8, 1, 1), Geometry((2, 2))),
    "wide groups": Layer((18, 4, 5), (20, 2, 2), Geometry(padding=(1, 0), groups=2)),
    "narrow groups": Layer((6, 5, 4), (9, 2, 3), Geometry((1, 2), (0, 1), groups=3)),
    "depthwise": Layer((70, 4, 4), (70, 2, 2), Geometry((2, 2), (1, 1), groups=70)),
    "1-D, split": Layer((3, 1, 300), (8, 1, 3), Geometry(dilation=(1, 4))),
    "one pixel": Layer((5, 1, 1), (4, 3, 5), Geometry(padding=(1, 2))),
    "fc": Layer((33, 1, 1), (5, 1, 1)),
}


def assert_matches(found: Tensor, expected: Tensor) -> None:
    assert found.dtype == torch.float32
    torch.testing.assert_close(found.double(), expected, rtol=1e-4, atol=1e-6 * expected.max())


def check_layer(layer: Layer, channels_last: bool = True, samples: int = 3) -> None:
    layout = torch.channels_last if channels_last else torch.contiguous_format
    tensors = operands(layer, samples, torch.float32, "cpu")
    v, inputs, weight = (tensor.contiguous(memory_format=layout) for tensor in tensors)
    for _, fused, _, reference in layer_cases(v, inputs, weight, layer.geometry):
        assert_matches(fused(), reference())


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("path", ["cpu", pytest.param("triton", marks=needs_triton)])
def test_layer_rules(path, name, channels_last):
    if path == "cpu":
        check_layer(LAYERS[name], channels_last)
    else:
        assert run_interpreted(uses_triton, torch.ones(1))
        run_interpreted(check_layer, LAYERS[name], channels_last)


@pytest.mark.parametrize("name", LAYERS)
def test_plain_definitions_follow_the_formulas(name):
    geometry = LAYERS[name].geometry
    v, inputs, weight = operands(LAYERS[name], 2, torch.float64, "cpu")

    def gradients(signal: Tensor, *at: Tensor) -> tuple[Tensor, ...]:
        return torch.func.vjp(lambda a, w: torch.conv2d(a, w, None, *geometry), *at)[1](signal)

    h_inputs, h_weight = gradients(v**2, inputs**2, weight**2)
    first, second = (gradients(v[[n]], inputs[[n]], weight)[1] for n in range(2))
    found = [plain() for _, _, plain, _ in layer_cases(v, inputs, weight, geometry)]
    torch.testing.assert_close(found, [h_inputs * (inputs > 0), h_weight, first**2 + second**2])


def test_cpu_path_with_many_tiles_and_chunks(monkeypatch):
    monkeypatch.setattr(curvature, "_TILE", 64)
    monkeypatch.setattr(curvature, "_PATCHES", 1000)
    monkeypatch.setattr(curvature, "_LARGE_PRODUCT", 10000)
    for layer in LAYERS.values():
        check_layer(layer, samples=5)


def pairs(least: int, most: int) -> st.SearchStrategy:
    return st.tuples(st.integers(least, most), st.integers(least, most))


@st.composite
def layers(draw: st.DrawFn) -> Layer:
    groups = draw(st.integers(1, 3))
    inputs, outputs = (groups * count for count in draw(pairs(1, 12)))
    geometry = Geometry(draw(pairs(1, 3)), draw(pairs(0, 2)), draw(pairs(1, 2)), groups)
    return Layer((inputs, *draw(pairs(5, 7))), (outputs, *draw(pairs(1, 3))), geometry)


@needs_triton
@settings(max_examples=6, deadline=None, derandomize=True, database=None)
@given(layers())
def test_any_geometry(layer):
    check_layer(layer)
    run_interpreted(check_layer, layer)


def check_several_samples_a_program() -> None:
    with mock.patch("bayesnas.kernels.cuda.curvature_tiles._PROGRAMS", 2):
        for name in ("strided and dilated", "narrow groups"):
            check_layer(LAYERS[name], samples=5)


def check_gate_shapes() -> None:
    h, a = torch.rand(2, 3, 70, 3, 2, generator=torch.Generator().manual_seed(0))
    shapes = [(), (70, 1, 1), (3, 1, 1, 1), (3, 70, 1, 1), (3, 2), (70, 1, 2), (1, 70, 3, 2)]
    for activations in (a, a.contiguous(memory_format=torch.channels_last), a[:1].expand_as(a)):
        for shape in shapes[:: 1 if activations.stride(1) == 1 else 2]:
            expected = curvature.plain_gate_reduction(h.double(), activations, shape)
            assert_matches(curvature.gate_reduction(h, activations, shape), expected)
    assert curvature.gate_reduction(torch.ones(20001), torch.full((20001,), 2.0), ()) == 80004


def check_benchmark_cases() -> None:
    for _, fused, plain, reference in cases("cpu", small=True):
        assert_matches(fused(), reference())
        assert_matches(plain(), reference())


def check_float16_does_not_overflow() -> None:
    h, a = torch.ones(2, 8, 2, 2).half(), torch.full((2, 8, 2, 2), 1000.0).half()
    assert curvature.gate_reduction(h, a, ()) == 64e6
    assert (curvature.weight_curvature(h, a, torch.ones(8, 8, 1, 1), Geometry()) == 8e6).all()


def check_offsets_past_32_bits() -> None:
    """The last sample lies 2^31 elements in. Pages that nothing touches are never allocated."""
    geometry = LAYERS["one pixel"].geometry
    v, inputs, weight = operands(LAYERS["one pixel"], 3, torch.float16, "cpu")
    far = torch.empty(2**31 + 8, dtype=torch.float16).as_strided(inputs.shape, (2**30, 1, 1, 1))
    for _, fused, _, reference in list(layer_cases(v, far.copy_(inputs), weight, geometry))[:2]:
        assert_matches(fused(), reference())


def check_whole_network() -> None:
    model, inputs = NETWORKS["supernet"]()
    for method in ("diagonal", "exact"):
        expected = hessian_diagonal(model.double(), [(inputs.double(),)], method=method)
        with torch.profiler.profile() as profile:
            found = hessian_diagonal(model.float(), [(inputs.float(),)], method=method)
        for name, value in found.items():
            assert_matches(value, expected[name])
        fused = {event.key for event in profile.key_averages() if "bayesnas::" in event.key}
        assert len(fused) == (3 if method == "diagonal" else 1)


def check_operator_registration() -> None:
    v, inputs, weight = operands(LAYERS["fc"], 2, torch.float32, "cpu")
    for operator, args in [
        (torch.ops.bayesnas.input_curvature, (v, inputs, weight, *Geometry(), True)),
        (torch.ops.bayesnas.weight_curvature, (v, inputs, weight.shape, *Geometry(), False)),
        (torch.ops.bayesnas.gate_reduction, (v, v, (5, 1, 1))),
    ]:
        torch.library.opcheck(operator.default, args, test_utils=("test_schema", "test_faketensor"))


@needs_triton
@pytest.mark.parametrize(
    "check",
    [
        check_several_samples_a_program,
        check_gate_shapes,
        check_benchmark_cases,
        check_float16_does_not_overflow,
        check_offsets_past_32_bits,
        check_whole_network,
        check_operator_registration,
    ],
)
def test_in_the_interpreter(check):
    run_interpreted(check)


def launch_on_a_huge_batch(name: str, dtype: torch.dtype) -> None:
    """More than 2^31 activations. Nothing runs, so one sample's memory can stand for all."""
    layer = LARGE_LAYERS[name]
    v, inputs, weight = operands(layer, 1, dtype, "cpu")
    samples = 2**31 // inputs.numel() + 1
    many_v, many_inputs = (tensor.expand(samples, -1, -1, -1) for tensor in (v, inputs))
    with mock.patch.object(curvature, "_like_inputs", return_value=inputs.float().clone()):
        curvature.input_curvature(many_v, many_inputs, weight, layer.geometry, masked=True)
    curvature.weight_curvature(many_v, many_inputs, weight, layer.geometry)
    curvature.squared_gradients(many_v, many_inputs, weight, layer.geometry)
    curvature.gate_reduction(v, v, (v.shape[1], 1, 1) if dtype is torch.float32 else ())


@needs_triton
@pytest.mark.parametrize(
    ("name", "dtype", "tensor_cores"),
    [("3x3 stride 2", torch.float32, True), ("depthwise 5x5 dilated", torch.bfloat16, False)],
)
def test_kernels_compile(name, dtype, tensor_cores):
    launches = compile_for_gpus(launch_on_a_huge_batch, name, dtype)
    assert len(launches) == 4 * 2
    for launch in launches:
        assert "atom." not in launch.ptx
        assert ("mma." in launch.ptx) == (tensor_cores and launch.kernel != "gate_reduction_kernel")
