"""Count a network's parameters and multiply-accumulates."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from bayesnas.modules import evaluating
from bayesnas.task import Batch


def count_params(model: nn.Module) -> int:
    """The number of parameters, frozen ones included and shared ones counted once."""
    return sum(parameter.numel() for parameter in model.parameters())


def count_macs(model: nn.Module, example: Tensor | Batch) -> int:
    """Multiply-accumulates per sample in convolutions, matrix products and attention.

    `example` is a batch of any size. It may lie on the meta device, with the model.
    """
    with evaluating(model), counting_macs() as counter:
        Batch.of(example).take([0]).run(model)
    return counter.macs


class MacCounter(TorchDispatchMode):
    """PyTorch's formulas without `FlopCounterMode`, whose module hooks need gradients."""

    macs = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if formula := flop_registry.get(func.overloadpacket):
            self.macs += formula(*args, **kwargs, out_val=result) // 2
        return result


@contextmanager
def counting_macs() -> Iterator[MacCounter]:
    """Count the multiply-accumulates of whatever runs inside, without gradients."""
    with _unfused(), torch.inference_mode(False), torch.no_grad(), MacCounter() as counter:
        yield counter


@contextmanager
def _unfused() -> Iterator[None]:
    """Fused attention and recurrent kernels would hide their products from the counter."""
    switches: tuple[Any, ...] = torch.backends.mkldnn, torch.backends.cudnn
    before = [switch.enabled for switch in switches]
    fast_path = torch.backends.mha.get_fastpath_enabled()
    try:
        torch.backends.mha.set_fastpath_enabled(False)
        for switch in switches:
            switch.enabled = False
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)
        for switch, enabled in zip(switches, before, strict=True):
            switch.enabled = enabled
