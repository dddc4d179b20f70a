"""Stand-ins for a few of PyTorch's operators, for the length of a training step.

Most avoid faults of their gradients, and one is faster. The model itself is not changed.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.node import map_aggregate
from torch.overrides import TorchFunctionMode

from bayesnas.kernels import long_conv

Substitutes = dict[str, Callable[..., Tensor]]
"""By the operator's name. Each is given the operator, and then its arguments."""


def _padded_pool(pool: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """On CUDA, the gradient for a channels-last input ignores the padding, without an error
    (https://github.com/pytorch/pytorch/issues/188344).
    """
    padding = args[2] if len(args) > 2 else kwargs.get("padding", 0)
    return pool(x.contiguous() if any(_sides(padding)) else x, *args, **kwargs)


def _strided_pointwise(
    conv: Any,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = (1, 1),
    padding: Any = (0, 0),
    dilation: Any = (1, 1),
    groups: int = 1,
) -> Tensor:
    """oneDNN corrupts memory in the gradient of a narrow, strided, channels-last 1x1 conv."""
    unpadded = isinstance(padding, str) or not any(_sides(padding))
    if weight.shape[2:] == (1, 1) and unpadded and max(steps := _sides(stride)) > 1:
        x, stride = x[..., :: steps[0], :: steps[-1]], (1, 1)
    return conv(x, weight, bias, stride, padding, dilation, groups)


def _cudnn_recurrent(layer: Any, *args: Any) -> Any:
    """cuDNN has no backward pass in eval mode, and under any autocast it computes in float16,
    whose gradients underflow. Training without dropout is the same function as eval mode.
    """
    *data, weights, biased, depth, dropout, training = args[: 8 if _is_packed(args) else 7]
    dtype, rest = weights[0].dtype, args[len(data) + 5 :]
    data = map_aggregate(data, lambda x: x.to(dtype) if x.is_floating_point() else x)  # type: ignore
    mode = dropout * training, training or torch.is_grad_enabled()
    with torch.autocast(weights[0].device.type, enabled=False):
        return layer(*data, weights, biased, depth, *mode, *rest)


def _is_packed(args: Sequence[Any]) -> bool:
    """The lengths then come before the state and the list of weights."""
    return isinstance(args[3], list | tuple)


def _sides(value: int | Sequence[int]) -> Sequence[int]:
    return [value] if isinstance(value, int) else value


POOLS: Substitutes = {"avg_pool1d": _padded_pool, "avg_pool2d": _padded_pool}
ON_CUDA = POOLS | dict.fromkeys(["lstm", "gru", "rnn_tanh", "rnn_relu"], _cudnn_recurrent)


def safely(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Call an ATen operator whose input may be channels-last."""
    name = getattr(operator, "_opname", "")
    if name in POOLS and args[0].is_cuda:
        return POOLS[name](operator, *args, **kwargs)
    if name == "conv2d" and args[0].is_cpu:
        return _strided_pointwise(operator, *args, **kwargs)
    return operator(*args, **kwargs)


def substitutes_for(model: nn.Module, *, autocast: bool) -> AbstractContextManager[Any]:
    """Those that `model` needs, as a context that can be entered many times."""
    found: Substitutes = {}
    if any(weight.is_cuda for weight in model.parameters()):
        found |= ON_CUDA
    else:
        convolutions = (module for module in model.modules() if isinstance(module, nn.Conv2d))
        unstrided = {id(conv.weight) for conv in convolutions if max(conv.stride) == 1}
        if any(w.shape[2:] == (1, 1) and id(w) not in unstrided for w in model.parameters()):
            found["conv2d"] = _strided_pointwise
        if autocast and any(map(long_conv.gains, model.parameters())):
            found["conv1d"] = long_conv.where_faster
    return Substituting(found) if found else nullcontext()


def sound_gradients(like: Tensor) -> AbstractContextManager[Any]:
    """For differentiating a model that is on the device of `like`, outside of training."""
    return Substituting(ON_CUDA) if like.is_cuda else nullcontext()


class Substituting(TorchFunctionMode):
    def __init__(self, substitutes: Substitutes) -> None:
        super().__init__()
        self.substitutes = substitutes

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A loaded export calls overloads, such as `conv2d.default`.
        name = getattr(func, "__name__", "").partition(".")[0]
        if args and (substitute := self.substitutes.get(name)):
            return substitute(func, *args, **kwargs or {})
        return func(*args, **kwargs or {})
