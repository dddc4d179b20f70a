"""PyTorch's switches for how exactly float32 is multiplied."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from bayesnas.devices import switched

_backends: Any = torch.backends


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Autocast and TensorFloat-32 round by more than a comparison of networks allows."""
    switches = [_backends.cuda.matmul, _backends.cudnn.conv, _backends.cudnn.rnn]
    with (
        switched([] if device.type == "cpu" else switches, "ieee"),
        torch.autocast(device.type, enabled=False),
    ):
        yield


@contextmanager
def readable_switches() -> Iterator[None]:
    """`torch.export` and Fabric read the older switches, which raise once a user has set an
    `fp32_precision` that they do not match.
    """
    cudnn, products = _backends.cudnn, [_backends.cuda.matmul, _backends.mkldnn.matmul]
    readers = [
        (lambda: cudnn.allow_tf32, [cudnn.conv, cudnn.rnn]),
        (lambda: (torch.get_float32_matmul_precision(), products[0].allow_tf32), products),
    ]
    with ExitStack() as changes:
        for read, switches in readers:
            for precision in ("ieee", "tf32"):
                if _raises(read):
                    changes.enter_context(switched(switches, precision))
        yield


def _raises(read: Callable[[], object]) -> bool:
    try:
        read()
    except RuntimeError:
        return True
    return False
