"""The device, the precision and the ranks that a pipeline runs with."""

import os
import warnings
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from numpy.random import SeedSequence
from torch import Tensor, nn

from bayesnas.devices import forked_randomness, seed_generators
from bayesnas.errors import UserError, first_line
from bayesnas.settings import Training

Agreed = TypeVar("Agreed")
MOST_TUNED_SHAPES, LEAST_TUNED_STEPS = 4, 1000


class Hardware:
    """With several devices, making one starts the other ranks, unless a launcher has.

    A single process takes the GPU that `model` is on, or else the current one.
    """

    def __init__(self, settings: Training, model: object = None) -> None:
        devices = int(os.environ.get("LOCAL_WORLD_SIZE", settings.devices))
        self.device, self.rank, self.ranks = _chosen_device(settings.device, devices, model), 0, 1
        self._ranks: Any = None
        if max(devices, int(os.environ.get("WORLD_SIZE", 1)) * ("LOCAL_RANK" in os.environ)) > 1:
            from bayesnas.engine.ranks import Ranks

            self._ranks = Ranks(self.device.type, devices)
            fabric = self._ranks.fabric
            self.device, self.rank, self.ranks = (
                fabric.device,
                fabric.global_rank,
                fabric.world_size,
            )
        self.on_gpu = self.device.type != "cpu"
        self.mixed = settings.precision == "bf16-mixed" or (
            settings.precision == "auto" and self.on_gpu and _has_bfloat16(self.device)
        )
        self._shapes: set[Hashable] = set()

    @contextmanager
    def isolated(self) -> Iterator["Hardware"]:
        """A call needs gradients whatever its caller's mode, and leaves the random numbers be."""
        with (
            self.together(),
            self.forked_randomness(),
            torch.inference_mode(False),
            torch.enable_grad(),
        ):
            yield self

    def together(self) -> AbstractContextManager[None]:
        """Around work in which the other ranks would wait for good if this one failed."""
        return self._ranks.noting_failure() if self._ranks else nullcontext()

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, torch.bfloat16) if self.mixed else nullcontext()

    @contextmanager
    def tuned_for(self, inputs: Sequence[Tensor], steps: int) -> Iterator[None]:
        """cuDNN times its algorithms for each new shape, which takes seconds. That pays only if
        batches keep their shapes, and the network does for many `steps`.
        """
        cudnn = torch.backends.cudnn
        if self.on_gpu and len(self._shapes) <= MOST_TUNED_SHAPES:
            self._shapes.add(tuple(tensor.shape for tensor in inputs))
        pays = steps >= LEAST_TUNED_STEPS and 0 < len(self._shapes) <= MOST_TUNED_SHAPES
        if not pays or cudnn.benchmark or _must_repeat():
            yield
            return
        cudnn.benchmark = True
        try:
            yield
        finally:
            cudnn.benchmark = False

    def place(self, model: nn.Module, *, channels_last: bool = True) -> None:
        """Move `model` to the device, and give every rank the first one's values."""
        model.to(self.device)
        for module in model.modules():
            if channels_last and isinstance(module, nn.Conv2d):
                module.to(memory_format=torch.channels_last)
        self.share([*model.parameters(), *model.buffers()])

    def forked_randomness(self) -> AbstractContextManager[None]:
        return forked_randomness(self.device)

    def seed(self, seed: int, *key: int) -> None:
        """Seed PyTorch. Each `key` gives another stream of the same run."""
        seed = int(SeedSequence([seed, *key]).generate_state(1)[0]) if key else seed
        seed_generators(seed, self.device)

    def wait(self) -> None:
        """Until every rank is here."""
        if self.ranks > 1:
            self._ranks.fabric.barrier()

    def average(self, tensors: Sequence[Tensor]) -> None:
        """Replace each tensor by its mean over the ranks."""
        if self.ranks > 1:
            flat = torch.cat([tensor.reshape(-1) for tensor in tensors])
            torch.distributed.all_reduce(flat)
            parts = flat.div_(self.ranks).split([tensor.numel() for tensor in tensors])
            for tensor, part in zip(tensors, parts, strict=True):
                tensor.copy_(part.view(tensor.shape))

    def agreed(self, value: Agreed) -> Agreed:
        """The first rank's."""
        return self._ranks.fabric.broadcast(value) if self.ranks > 1 else value

    def share(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite each tensor with the first rank's."""
        if self.ranks > 1:
            for tensor in tensors:
                dense = tensor.detach().to(self.device).contiguous()
                torch.distributed.broadcast(dense, 0)
                tensor.detach().copy_(dense)


def _chosen_device(wanted: str, devices: int, model: object) -> torch.device:
    gpus = 0 if wanted == "cpu" else torch.cuda.device_count()
    if wanted == "cpu" or (wanted == "auto" and not gpus):
        return torch.device("cpu")
    if devices > gpus:
        raise UserError(
            f"{devices} CUDA device(s) asked for, {gpus} found: lower devices, or device=cpu."
        )
    try:
        return _working_gpu(model)
    except (RuntimeError, AssertionError, torch.cuda.DeferredCudaCallError) as error:
        problem = f"The GPU cannot be used: {first_line(error)}"
        if wanted == "cuda":
            raise UserError(problem) from error
        warnings.warn(f"{problem} Running on the CPU.", stacklevel=1)
        return torch.device("cpu")


def _working_gpu(model: object) -> torch.device:
    """PyTorch also counts a GPU that its driver or its build cannot run."""
    if "LOCAL_RANK" in os.environ:  # or every rank would take memory on the first GPU
        index = int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count()
        device = torch.device("cuda", index)
    else:
        weights = model.parameters() if isinstance(model, nn.Module) else ()
        device = next((x.device for x in weights if x.is_cuda), torch.device("cuda"))
    return torch.ones(1, device=device).device


def _must_repeat() -> bool:
    return torch.backends.cudnn.deterministic or torch.are_deterministic_algorithms_enabled()


def _has_bfloat16(device: torch.device) -> bool:
    return bool(torch.version.hip) or torch.cuda.get_device_capability(device) >= (8, 0)
