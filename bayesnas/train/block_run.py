"""The data and the files of a command that ends with a trained chain of blocks."""

from dataclasses import replace
from typing import Any

import torch

from bayesnas.compress.command_settings import CompressCommand
from bayesnas.compress.held_out_data import HeldOutData
from bayesnas.compress.outcome import Storing
from bayesnas.compress.result import CompressResult, Sized
from bayesnas.compress.scaling import target_scale
from bayesnas.compress.starting_point import StartingPoint
from bayesnas.data.dataset import Dataset
from bayesnas.data.load import load_dataset
from bayesnas.data.loader import make_loaders
from bayesnas.engine.hardware import Hardware
from bayesnas.errors import UserError
from bayesnas.models.blocks.network import BlockNetwork
from bayesnas.runs.execute import Result
from bayesnas.runs.folder import RunFolder
from bayesnas.saving import save
from bayesnas.surgery.plan import Plan
from bayesnas.task import Batch
from bayesnas.uncertainty.calibration import calibrate

RIVAL = "rival"  # the folder, and the key in `result.json`, of the network that lost


def block_dataset(settings: Any) -> Dataset:
    if settings.dataset.name in ("text", "masks"):
        raise UserError(
            f"dataset={settings.dataset.name} is for bayesnas.compress: blocks take images, "
            "signals and tables."
        )
    dataset = load_dataset(settings.dataset, settings.data_root, loss=settings.loss)
    values = dataset.predicts == "values"
    return replace(dataset, target_scale=target_scale(dataset)) if values else dataset


def is_table(dataset: Dataset) -> bool:
    """Rows of an array are a table too, where each column has its own scale."""
    return len(dataset.shape) == 1 or dataset.mean.ndim > 1


class BlockRun:
    """It writes what a compression does, and `architecture.json`.

    `shipping` has the settings `onnx`, `quantize` and `latency_batch`.
    """

    def __init__(
        self,
        folder: RunFolder,
        settings: Any,
        dataset: Dataset,
        hardware: Hardware,
        **shipping: Any,
    ) -> None:
        self._folder, self._settings, self._dataset = folder, settings, dataset
        self._hardware, self._shipping = hardware, CompressCommand(**shipping)
        self.loaders = make_loaders(dataset, settings.batch_size, hardware, cutout=settings.cutout)
        self._held_out = HeldOutData(
            torch.nn.Identity(), dataset, settings.batch_size, hardware.device, trains=True
        )

    def store(self, network: Any, rival: Any = None) -> Result:
        """The `rival` is scored and timed beside the `network`, and saved in a folder."""
        dataset, settings, hardware = self._dataset, self._settings, self._hardware
        self._folder.write("architecture.json", self._described(network))
        if rival is not None:
            self._folder.write_folder(
                RIVAL,
                lambda path: save(rival, path),
                lambda path: (path / "architecture.json").write_bytes(self._described(rival)),
            )
        ours = Sized(network, **network.architecture.sizes(), widths={}, score=None)
        other = rival and Sized(rival, **rival.architecture.sizes(), widths={}, score=None)
        found = CompressResult(
            **vars(ours),
            dense=other or ours,
            verdict=None,
            plan=Plan(),
            zeros=0,
            left_whole={},
            sizes={},
        )
        timed = Batch((next(iter(self.loaders.train))[0],)).repeated(self._shipping.latency_batch)
        start = StartingPoint(network, dataset, settings.loss, 0, as_given=True)
        stored = Storing(self._folder, self._shipping, start, self._held_out, hardware, timed, True)
        result = stored(found)
        figures = result.pop("dense")
        for key in "widths", "zeros", "left_whole", "sizes", "start", "verdict":
            del result[key]
        if rival is not None:
            del figures["widths"]
            result[RIVAL] = figures
        return result | {"blocks": network.architecture.notation()}

    def calibration(self, network: Any, epochs: int) -> Result:
        if self._dataset.predicts != "class":
            return {}
        model, macs = network.to(self._hardware.device), network.architecture.sizes()["macs"]
        return calibrate(
            model, self.loaders, self._folder, macs, epochs, self._settings.calibration
        )

    def _described(self, network: BlockNetwork) -> bytes:
        data = {"dataset": self._dataset.name, "loss": self._settings.loss}
        return replace(network.architecture, **data).to_json().encode()
