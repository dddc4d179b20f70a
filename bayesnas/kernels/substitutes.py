"""Stand-ins for a few of PyTorch's operators, for the length of a training step.

Two avoid faults of channels-last gradients, and one is faster. The model itself is not changed.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor, nn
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


def _sides(value: int | Sequence[int]) -> Sequence[int]:
    return [value] if isinstance(value, int) else value


POOLS: Substitutes = {"avg_pool1d": _padded_pool, "avg_pool2d": _padded_pool}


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
        found |= POOLS
    else:
        convolutions = (module for module in model.modules() if isinstance(module, nn.Conv2d))
        unstrided = {id(conv.weight) for conv in convolutions if max(conv.stride) == 1}
        if any(w.shape[2:] == (1, 1) and id(w) not in unstrided for w in model.parameters()):
            found["conv2d"] = _strided_pointwise
        if autocast and any(map(long_conv.gains, model.parameters())):
            found["conv1d"] = long_conv.where_faster
    return Substituting(found) if found else nullcontext()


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
