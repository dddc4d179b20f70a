"""From a budget to the sizes of the supernet and of the plain network."""

from bisect import bisect_right
from dataclasses import replace
from math import prod

import torch
from torch import Tensor, nn

from bayesnas.bayes.budget import Absolute
from bayesnas.engine.hardware import Hardware
from bayesnas.engine.workload import Workload
from bayesnas.errors import UserError
from bayesnas.graph.latency import milliseconds
from bayesnas.models.blocks.design import BlockArchitecture
from bayesnas.models.blocks.network import BlockNetwork
from bayesnas.models.blocks.space import BlockSpace, widest
from bayesnas.search.settings import SearchSettings
from bayesnas.settings import Budget

USUAL_MACS_A_VALUE = 2000  # of a sample
TIMED_WIDTHS = 2, 4, 6, 8, 12, 16, 20, 24, 32, 40, 48, 64, 96, 128, 192
WIDTH_IF_NONE_FITS = 8  # time then goes to starting operators, so fewer blocks can be this wide
# onnxruntime convolves images in blocks of channels, and is slower at any width in between.
RUNTIME_BLOCK = 16


def absolute_budget(space: BlockSpace, given: Budget) -> Budget:
    """There is no dense network for a budget to be a fraction of."""
    for name, size in given.sizes().items():
        if name != "latency" and size <= 1:
            raise UserError(
                f"budget.{name}={size} is a fraction, but in space=blocks the budget sets the "
                "supernet's size: give a count, such as budget.macs=5e6."
            )
    if not given.sizes():
        return Budget(macs=USUAL_MACS_A_VALUE * prod(space.input_shape))
    return Budget(given.params, given.macs, given.latency and Absolute(given.latency))


class BlockSizes(nn.Module):
    """`timed` is the widest plain network within a budget of latency, or 0 if there is none.

    Checkpoints hold it, as the clock may say otherwise when a run resumes.
    """

    timed: Tensor

    def __init__(
        self, space: BlockSpace, settings: SearchSettings, work: Workload, hardware: Hardware
    ) -> None:
        super().__init__()
        self._given, self._budget, width = space, settings.budget, 0
        blocked = replace(space, multiple=RUNTIME_BLOCK)
        aligns = settings.onnx and space.axes == 2 and widest(blocked.plain, self._counted())
        self._aligned = blocked if aligns else space
        if (latency := settings.budget.latency) is not None:

            def slow(width: float) -> bool:
                time = _milliseconds(self._space_at(width).plain(width), settings, work, hardware)
                return hardware.agreed(time > latency)

            width = (0, *TIMED_WIDTHS)[bisect_right(TIMED_WIDTHS, False, key=slow)]
        self.register_buffer("timed", torch.tensor(width))

    @property
    def space(self) -> BlockSpace:
        return self._space_at(float(self.timed))

    def supernet(self) -> BlockArchitecture:
        return self.space.supernet_for(self._counts())

    def plain(self) -> BlockArchitecture | None:
        """None if the narrowest is over the budget."""
        width = widest(self.space.plain, self._counts())
        too_slow = self._budget.latency is not None and not self.timed
        return None if width is None or too_slow else self.space.plain(width)

    def _space_at(self, width: float) -> BlockSpace:
        return self._aligned if width >= RUNTIME_BLOCK else self._given

    def _counted(self) -> dict[str, float]:
        return {name: size for name, size in self._budget.sizes().items() if name != "latency"}

    def _counts(self) -> dict[str, float]:
        counts = self._counted()
        if self._budget.latency is not None:
            width = float(self.timed) or WIDTH_IF_NONE_FITS
            macs = self.space.plain(width).sizes()["macs"]
            counts["macs"] = min(macs, counts.get("macs", macs))
        return counts


def _milliseconds(
    architecture: BlockArchitecture, settings: SearchSettings, work: Workload, hardware: Hardware
) -> float:
    model, batch = BlockNetwork(architecture).eval(), work.example.repeated(settings.latency_batch)
    if settings.onnx:
        from bayesnas.deploy.speed import as_deployed

        batch = batch.map(lambda tensor: tensor.cpu().contiguous())
        return milliseconds([as_deployed(model, batch, settings.quantize)], batch)[0]
    work.place(model)
    with hardware.autocast():
        return milliseconds([model], batch)[0]
