"""Starting the other processes, and parting from them. Nothing else knows Fabric."""

import atexit
import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager

from lightning_fabric import Fabric
from lightning_fabric.plugins.environments import LightningEnvironment, TorchElasticEnvironment
from torch import distributed

from bayesnas.errors import Stopped
from bayesnas.graph.precision import readable_switches

SECONDS_TO_END, SECONDS_AFTER_FAILURE = 60, 3


class Ranks:
    """Making one starts the other ranks, unless a launcher has."""

    def __init__(self, accelerator: str, devices: int) -> None:
        # Left to itself, Fabric takes any SLURM or MPI allocation for ranks that it must wait for.
        launched = TorchElasticEnvironment.detect()
        self.fabric = Fabric(
            plugins=[TorchElasticEnvironment() if launched else LightningEnvironment()],
            accelerator=accelerator,
            devices=devices,
            num_nodes=max(1, int(os.environ.get("WORLD_SIZE", devices)) // devices),
        )
        with readable_switches():
            self.fabric.launch()
        self._failed = False
        atexit.register(self.part)  # after Fabric's own handler, and so run before it

    @contextmanager
    def noting_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._failed = not isinstance(error, Stopped)  # all ranks stop at the same step
            raise

    def part(self) -> None:
        """NCCL disconnects only with every rank's help, so the children end after that. If this
        rank has failed, the others wait for something else and would never give it.
        """
        if distributed.is_initialized():
            if self._failed and distributed.get_backend() == "nccl":
                distributed.distributed_c10d._abort_process_group()
            else:  # Fabric leaves Gloo connected, whose thread then aborts the process
                distributed.destroy_process_group()
        for child in getattr(self.fabric.strategy.launcher, "procs", ()):
            try:
                child.wait(SECONDS_AFTER_FAILURE if self._failed else SECONDS_TO_END)
            except subprocess.TimeoutExpired:
                child.kill()
