"""A forward and backward pass as one CUDA graph, so that its many small launches cost one."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Passes = Callable[[Tensor, Tensor], Tensor]
WARM_UPS = 2  # Triton compiles and cuDNN chooses in these; neither may happen in a capture


class Replay:
    """Stands in for `passes`, which must replace the gradients of `parameters`, do the same work
    on every batch of one shape, and never wait for the device.

    The next call overwrites what it returns. Batches unlike the first run as usual.
    """

    def __init__(self, passes: Passes, parameters: Sequence[Tensor]) -> None:
        self.passes, self.parameters = passes, parameters
        self._batch: list[Tensor] = []
        self._calls, self._graph = 0, torch.cuda.CUDAGraph()
        self._stream = torch.cuda.Stream(parameters[0].device)

    def __call__(self, *batch: Tensor) -> Tensor:
        with torch.cuda.device_of(self.parameters[0]):  # a capture acts on the current device
            return self._step(batch)

    def _step(self, batch: Sequence[Tensor]) -> Tensor:
        self._batch = self._batch or [torch.empty_like(tensor) for tensor in batch]
        pairs = list(zip(self._batch, batch, strict=True))
        if any(kept.shape != new.shape for kept, new in pairs):
            return self.passes(*batch)
        for kept, new in pairs:
            kept.copy_(new)
        self._calls += 1
        if self._calls <= WARM_UPS:
            return self._warm_up()
        if self._calls == WARM_UPS + 1:
            # A loader's thread may be pinning memory meanwhile.
            with torch.cuda.graph(
                self._graph, stream=self._stream, capture_error_mode="thread_local"
            ):
                self._result = self.passes(*self._batch)
            self._grads = [parameter.grad for parameter in self.parameters]
        self._graph.replay()
        for parameter, grad in zip(self.parameters, self._grads, strict=True):
            parameter.grad = grad
        return self._result

    def _warm_up(self) -> Tensor:
        usual = torch.cuda.current_stream()
        self._stream.wait_stream(usual)
        with torch.cuda.stream(self._stream):
            result = self.passes(*self._batch)
        usual.wait_stream(self._stream)
        return result
