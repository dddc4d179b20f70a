"""What callers rely on besides the numbers: stock models, errors, memory, and no side effects."""

import copy
import doctest
from unittest import mock

import pytest
import timm
import torch
from torch import nn
from torch.profiler import profile
from torch.utils.data import DataLoader, TensorDataset
from torchvision.models import ResNet, VisionTransformer
from torchvision.models.resnet import BasicBlock

from bayesnas.curvature import METHODS, Gate, gate_curvature, hessian, hessian_diagonal
from bayesnas.errors import UserError
from tests.curvature.networks import NETWORKS, Net, chain

STOCK = {
    "torchvision resnet": lambda: ResNet(BasicBlock, [1, 1, 1, 1], num_classes=1),
    "torchvision vit": lambda: VisionTransformer(32, 16, 1, 2, 8, 16, num_classes=1),
    "timm efficientnet": lambda: timm.create_model("test_efficientnet", num_classes=1),
    "timm convnext": lambda: timm.create_model("test_convnext", num_classes=1),
    "timm vit": lambda: timm.create_model("test_vit", num_classes=1, img_size=32, depth=1),
}


@pytest.mark.parametrize("name", STOCK)
def test_stock_models(name):
    torch.manual_seed(0)
    model, inputs = STOCK[name]().double().eval(), torch.randn(2, 3, 32, 32).double()
    for parameter in model.parameters():
        parameter.detach().add_(0.02 * torch.randn_like(parameter))
    # With one output and unit noise, the Gauss-Newton diagonal is the mean squared gradient.
    first, second = (torch.autograd.grad(model(x), model.parameters()) for x in inputs.split(1))
    found = hessian_diagonal(model, [(inputs, None)], "mse")
    expected = [(a.square() + b.square()) / 2 for a, b in zip(first, second, strict=True)]
    # timm resamples position embeddings in float32.
    torch.testing.assert_close(list(found.values()), expected, rtol=1e-5, atol=1e-20)
    diagonal = hessian_diagonal(model, [(inputs, None)], "mse", "diagonal")
    assert all(value.isfinite().all() and value.min() >= 0 for value in diagonal.values())
    assert next(iter(diagonal.values())).any()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("measure", [hessian_diagonal, gate_curvature])
def test_nothing_of_the_callers_changes(measure, method):
    model, inputs = NETWORKS["supernet"]()
    model.train().head.eval()
    model.stem.bias.requires_grad_(False)
    model.stem.weight.grad = torch.ones_like(model.stem.weight)
    before, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    loader = DataLoader(TensorDataset(inputs, inputs), batch_size=3, shuffle=True)
    with torch.inference_mode():
        found = measure(model, loader, method=method, generator=torch.Generator())

    assert found["edges.weight"].all() and not found["edges.weight"].requires_grad
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert [name for name, module in model.named_modules() if not module.training] == ["head"]
    assert [name for name, p in model.named_parameters() if not p.requires_grad] == ["stem.bias"]
    assert [name for name, p in model.named_parameters() if p.grad is not None] == ["stem.weight"]
    assert (model.stem.weight.grad == 1).all() and model.edges().shape == (1, 2)


def test_factored_gates_take_one_pass_with_no_weight_gradients():
    seen = []

    def forward(m, x):
        outputs = m.fc(x * m.gate())
        if torch.is_grad_enabled():  # else it is the trial that works out the task
            seen.append((m.gate().shape, m.fc.weight.requires_grad))
            outputs.register_hook(lambda _: seen.append("backward"))
        return outputs

    gate_curvature(Net(forward, gate=Gate(4), fc=nn.Linear(4, 3)), [(torch.ones(5, 4), None)])
    assert seen == [((5, 4), False), "backward"]


def test_a_failed_pass_restores_the_model():
    model, inputs = NETWORKS["supernet"]()
    with pytest.raises(RuntimeError, match="channels"):
        gate_curvature(model.train(), [(inputs, None), (inputs.repeat(1, 2, 1, 1), None)])
    assert model.training and model.stem.weight.requires_grad and len(model.edges()) == 1


@pytest.mark.parametrize("method", METHODS)
def test_half_precision_is_measured_in_float32(method):
    inputs = torch.full((2, 3), 1000.0).half()
    found = hessian_diagonal(nn.Linear(3, 2).half(), [(inputs, None)], "mse", method)
    torch.testing.assert_close(found["weight"], torch.full((2, 3), 1e6))


@pytest.mark.parametrize("method", METHODS)
def test_an_unknown_operator_is_named_where_it_matters(method):
    model = chain(nn.Linear(2, 2), Net(lambda m, x: x.cumsum(1)), features=2)
    batches = [(torch.ones(2, 2), None)]
    with pytest.raises(UserError, match=r"operator 'cumsum' in layer '1' \(Net\)"):
        hessian_diagonal(model, batches, method=method)
    assert list(hessian_diagonal(model, batches, method=method, parameters=["3.bias"])) == [
        "3.bias"
    ]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"loss": "hinge"}, "Unknown loss 'hinge'"),
        ({"method": "kfac"}, "Unknown curvature method 'kfac'"),
        ({"sigma": 0}, "sigma must be positive"),
        ({"parameters": ["wieght"]}, "did you mean 'weight'"),
        ({"batches": []}, "no samples"),
        ({"batches": ["text"]}, "A batch must be"),
        ({"batches": torch.ones(3, 2)}, "must be a list or a loader"),
        ({"model": nn.ReLU()}, "no parameters"),
        ({"model": nn.Linear(2, 1)}, "two or more classes"),
        ({"model": nn.Linear(5, 2)}, r"does not fit inputs of shape \[3, 2\]"),
        ({"model": Net(lambda m, x: m.gain.sum(), gain=(2,))}, "no tensor with a row for each"),
        ({"model": nn.BatchNorm1d(2, track_running_stats=False)}, "mixes the samples"),
        ({"model": Net(lambda m, x: x - m.gain * x.mean(), gain=(2,))}, "mixes the samples"),
    ],
)
def test_bad_input_gets_one_line(change, message):
    arguments = {"model": nn.Linear(2, 2), "batches": [(torch.ones(3, 2), None)]} | change
    with pytest.raises(UserError, match=message) as error:
        hessian_diagonal(**arguments)
    assert "\n" not in str(error.value)


def test_gate_curvature_needs_a_gate():
    with pytest.raises(UserError, match="has no Gate"):
        gate_curvature(nn.Linear(2, 2), [(torch.ones(3, 2), None)])


def test_gate_curvature_refuses_batch_statistics():
    model = Net(
        lambda m, x: m.norm(x * m.gate()),
        gate=Gate(2),
        norm=nn.BatchNorm1d(2, track_running_stats=False),
    )
    with pytest.raises(UserError, match="'norm' mixes the samples"):
        gate_curvature(model, [(torch.ones(3, 2), None)])


def peak_bytes(run) -> int:
    with profile(profile_memory=True) as profiler:
        run()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return int(torch.tensor(changes).cumsum(0).max())


@pytest.mark.parametrize(
    ("method", "classes"), [("diagonal", 1000), ("factored", 1000), ("exact", 16)]
)
def test_memory_is_a_training_steps(method, classes):
    def block(channels: int) -> list[nn.Module]:
        return [nn.Conv2d(channels, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(inplace=True)]

    head = [nn.AvgPool2d(8), nn.Flatten(), nn.Linear(256, classes)]
    model = nn.Sequential(*block(3), *block(16), *block(16), *head)
    inputs = torch.ones(48, 3, 32, 32)
    step = peak_bytes(lambda: model(inputs).sum().backward())
    batches = [(inputs, None)] * (1 if method == "exact" else 4)
    assert peak_bytes(lambda: hessian_diagonal(model, batches, method=method)) < 2 * step


def test_the_docstring_example():
    assert doctest.testmod(hessian) == (0, 2)


@pytest.mark.parametrize("method", ["diagonal", "exact"])
def test_tiny_batches_in_a_reused_tensor_are_joined_without_changing_the_result(method):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 10_000), nn.Tanh(), nn.Linear(10_000, 3)).double()
    inputs, reused = torch.randn(130, 4).double(), torch.empty(2, 4).double()
    batches = ((reused.copy_(part),) for part in inputs.split(2))
    with mock.patch.object(hessian, "Tape", wraps=hessian.Tape) as captures:
        joined = hessian_diagonal(model, batches, method=method)
    assert [call.args[2].samples for call in captures.call_args_list] == [2, 52, 24]
    torch.testing.assert_close(joined, hessian_diagonal(model, [(inputs,)], method=method))
