"""Devices, precision and ranks. Nothing else knows Fabric."""

import atexit
import os
import subprocess
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import TypeVar

import torch
from lightning_fabric import Fabric
from lightning_fabric.plugins.environments import LightningEnvironment, TorchElasticEnvironment
from numpy.random import SeedSequence
from torch import Tensor, nn

from bayesnas.errors import UserError
from bayesnas.settings import Training

Agreed = TypeVar("Agreed")


class Hardware:
    """With several devices, making one starts the other ranks, unless a launcher has."""

    def __init__(self, settings: Training) -> None:
        gpus = torch.cuda.device_count()
        cuda = settings.device == "cuda" or (settings.device == "auto" and gpus > 0)
        devices = int(os.environ.get("LOCAL_WORLD_SIZE", settings.devices))
        if cuda and devices > gpus:
            raise UserError(
                f"{devices} CUDA device(s) asked for, {gpus} found: lower devices, or device=cpu."
            )
        self.mixed = settings.precision == "bf16-mixed" or (
            settings.precision == "auto"
            and cuda
            and torch.cuda.is_bf16_supported(including_emulation=False)
        )
        # Left to itself, Fabric takes any SLURM or MPI allocation for ranks that it must wait for.
        launched = TorchElasticEnvironment.detect()
        self._fabric = Fabric(
            plugins=[TorchElasticEnvironment() if launched else LightningEnvironment()],
            accelerator="cuda" if cuda else "cpu",
            devices=devices,
            num_nodes=max(1, int(os.environ.get("WORLD_SIZE", devices)) // devices),
            precision="bf16-mixed" if self.mixed else "32-true",
        )
        self._fabric.launch()
        atexit.register(_disconnect)
        for process in getattr(self._fabric.strategy.launcher, "procs", ()):
            atexit.register(_end, process)
        self.device = self._fabric.device
        self.rank, self.ranks = self._fabric.global_rank, self._fabric.world_size

    def autocast(self) -> AbstractContextManager[None]:
        return self._fabric.autocast()

    def place(self, model: nn.Module, *, channels_last: bool = True) -> None:
        """Move `model` to the device, and give every rank the first one's values."""
        model.to(self.device)
        for module in model.modules():
            if channels_last and isinstance(module, nn.Conv2d):
                module.to(memory_format=torch.channels_last)
        self.share([*model.parameters(), *model.buffers()])

    def forked_randomness(self) -> AbstractContextManager[None]:
        return torch.random.fork_rng([self.device] if self.device.type == "cuda" else [])

    def seed(self, seed: int, *key: int) -> None:
        """Seed PyTorch. Each `key` gives another stream of the same run."""
        seed = int(SeedSequence([seed, *key]).generate_state(1)[0]) if key else seed
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def wait(self) -> None:
        """Until every rank is here."""
        self._fabric.barrier()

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
        return self._fabric.broadcast(value) if self.ranks > 1 else value

    def share(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite each tensor with the first rank's."""
        if self.ranks > 1:
            for tensor in tensors:
                dense = tensor.detach().to(self.device).contiguous()
                torch.distributed.broadcast(dense, 0)
                tensor.detach().copy_(dense)


def _disconnect() -> None:
    """Fabric does this only for NCCL. A Gloo thread that outlives Python aborts the process."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


def _end(process: subprocess.Popen[bytes]) -> None:
    """If the first rank fails, the others may wait for it for good."""
    try:
        process.wait(timeout=3)
    except subprocess.TimeoutExpired:
        process.kill()
