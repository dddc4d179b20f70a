"""A recorded run, played again on other inputs, against the model and its gradients."""

import pytest
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from bayesnas.curvature import hessian_diagonal
from bayesnas.curvature.tape import Tape
from bayesnas.graph.nodes import op_name
from bayesnas.graph.record import Recording, record
from bayesnas.task import Batch, Task
from tests.curvature.networks import Net, randomised
from tests.curvature.test_estimators import assert_same, gauss_newton


def after_a_layer(function) -> tuple[nn.Module, Tensor]:
    return randomised(Net(lambda m, x: function(m.fc(x)), fc=nn.Linear(3, 4)), 3)


def recorded(model: nn.Module, inputs: Tensor) -> Recording:
    return record(model, lambda: model(inputs), [inputs])


def through_a_slice(y):
    y[:, 1:3].mul_(3).tanh_()
    return y


def into_the_base_of_an_earlier_view(y):
    column = y[:, :1]
    y += 1
    return y * column


def through_a_view_of_a_view(y):
    other = y.t()[2]
    y.view(-1, 2, 2).transpose(1, 2)[:, 0].sigmoid_()
    return y + other[:, None]


def through_a_reshape(y):
    y.view(-1, 2, 2).tanh_()
    return y


def into_a_new_tensor(y):
    result = y.new_zeros(len(y), 6)
    result[:, ::2] = y[:, :3]
    result[:, 1] += y[:, 3]
    return result


def with_a_constant_and_a_new_axis(y):
    y[:, 0] = 2.0
    return (y * torch.tensor([1.0, 2, 3, 4])).unsqueeze_(1).sin().squeeze_(1)


def with_a_block_without_gradients(y):
    with torch.no_grad():
        norm = y.square().sum(1, keepdim=True)
    return y / norm


def with_a_view_without_gradients(y):
    with torch.no_grad():
        column = y[:, :1]
    return y * column


def with_a_write_without_gradients(y):
    y = y + 1
    with torch.no_grad():
        y.mul_(3)
    return y.sin()


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return 3 * ctx.saved_tensors[0].square() * gradient


FUNCTIONS = {
    function.__name__: function
    for function in (
        through_a_slice,
        into_the_base_of_an_earlier_view,
        through_a_view_of_a_view,
        through_a_reshape,
        into_a_new_tensor,
        with_a_constant_and_a_new_axis,
        with_a_block_without_gradients,
        with_a_view_without_gradients,
        with_a_write_without_gradients,
    )
} | {
    "autograd.Function": Cube.apply,
    "data": lambda y: y * y.data,
    "checkpoint": lambda y: checkpoint(torch.sin, y, use_reentrant=False),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_replay_is_the_model(name):
    model, inputs = after_a_layer(FUNCTIONS[name])
    tape = Tape(model, Task(), Batch.of(inputs.flip(0) + 1), dict(model.named_parameters()))
    assert tape.reusable
    assert not any(op_name(node).endswith("_") for node in tape.calls)
    assert_same(tape.run(Batch.of(inputs)), model(inputs))
    found = hessian_diagonal(model, [inputs], method="exact")
    assert_same(found, gauss_newton(model, inputs, "cross_entropy"))


READERS = {
    "a branch": lambda y: y.sin() if y.max() > 2 else y.tanh(),
    "item": lambda y: y * y.argmax().item(),
    "tolist": lambda y: y * y.detach().tolist()[0][0],
    "numpy": lambda y: y * float(y.detach().numpy().max()),
    "a mask's count": lambda y: y * len(y[y > 0]),
    "where": lambda y: y * len(torch.where(y > 0)[0]),
    "nonzero": lambda y: y * len((y > 0).nonzero(as_tuple=True)[0]),
    "unique": lambda y: y * len(y.detach().round().unique()),
    "arange": lambda y: y * len(torch.arange((y > 0).sum())),
    "a slice's end": lambda y: y * y.flatten()[: (y > 0).sum()].numel(),
}


@pytest.mark.parametrize("name", READERS)
def test_a_model_that_reads_values_is_recorded_for_every_batch(name):
    model, inputs = after_a_layer(READERS[name])
    inputs = inputs * torch.tensor([0.1, 9, 1, -5, 3])[:, None]
    assert recorded(model, inputs).depends_on_values
    found = hessian_diagonal(model, inputs.split(1), method="exact")
    assert_same(found, gauss_newton(model, inputs, "cross_entropy"))


def test_weights_that_a_forward_constrains_keep_their_curvature():
    def forward(m, x):
        with torch.no_grad():
            m.fc.weight.copy_(m.fc.weight.clamp(-0.3, 0.3))
        return m.fc(x)

    model, inputs = randomised(Net(forward, fc=nn.Linear(3, 4)), 3)
    found = hessian_diagonal(model, [inputs], method="exact")
    assert_same(found, gauss_newton(model, inputs, "cross_entropy"))


def test_nodes_know_their_module_and_the_model_keeps_no_hook():
    model = nn.Sequential(nn.Linear(3, 4), nn.Sequential(nn.ReLU(inplace=True), nn.LayerNorm(4)))
    recording = recorded(model, torch.ones(2, 3))
    calls = [node for node in recording.graph.nodes if op_name(node)]
    found = [(op_name(node), node.meta["module"]) for node in calls]
    assert found == [("linear", "0"), ("relu", "1.0"), ("layer_norm", "1.1")]
    assert recording.outputs == calls[-1:] == [recording.calls[0].result]
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())
