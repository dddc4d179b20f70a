"""From a finished compression to its run's files, and the figures of `result.json`."""

from dataclasses import asdict, dataclass, replace

import torch
from torch import nn

from bayesnas.compress.command_settings import CompressCommand
from bayesnas.compress.held_out_data import HeldOutData
from bayesnas.compress.result import CompressResult, Sized
from bayesnas.compress.shipping import exported, unscaled, write_hugging_face
from bayesnas.compress.starting_point import StartingPoint
from bayesnas.data.metrics import MAIN, MEASURES
from bayesnas.data.scores import score
from bayesnas.deploy import OnnxModule
from bayesnas.engine.hardware import Hardware
from bayesnas.errors import UserError
from bayesnas.graph.cost import count_macs, count_params
from bayesnas.graph.latency import milliseconds
from bayesnas.models.weights import weights_file
from bayesnas.modules import copy_model
from bayesnas.runs.execute import Result
from bayesnas.runs.folder import RunFolder
from bayesnas.saving import save
from bayesnas.task import Batch


@dataclass(frozen=True)
class Storing:
    """`timed` is the call that latency is measured on, in the memory format that trained."""

    folder: RunFolder
    settings: CompressCommand
    start: StartingPoint
    held_out: HeldOutData
    hardware: Hardware
    timed: Batch
    channels_last: bool

    def __call__(self, found: CompressResult) -> Result:
        notes = self._write(found)
        models = [found.dense.model, found.model, *found.sizes.values()]
        dense, small, *others = placed = [self._placed(model) for model in models]
        with self.hardware.autocast():
            dense_time, time, *times = milliseconds(placed, self.timed)
        sizes = [
            {"file": self._write_size(fraction, network), **self._size_figures(on_device, own_time)}
            for (fraction, network), on_device, own_time in zip(
                found.sizes.items(), others, times, strict=True
            )
        ]
        result = {
            **self._figures(found, small, time),
            "verdict": self._verdict(found),
            "predicts": self.start.dataset.predicts,
            "samples": self.held_out.samples,
            "timed_shape": list(self.timed.inputs()[0].shape),
            "zeros": found.zeros,
            "dense": self._figures(found.dense, dense, dense_time),
            "left_whole": found.left_whole,
            "sizes": sizes,
            "start": self.start.facts,
            **notes,
        }
        if self.settings.onnx:
            self._add_onnx(found, result)
        return result

    def _write(self, found: CompressResult) -> Result:
        folder, start = self.folder, self.start
        save(found.model, folder.path)
        if start.preprocessor is not None:
            write_hugging_face(folder, start, found.model, self.settings.uniform)
        if not start.as_given:
            folder.write("dense.safetensors", weights_file(found.dense.model.state_dict()))
        try:
            content, _ = exported(found.model, start, "pt2")
        except UserError as error:  # the saved form has the network all the same
            return {"pt2_error": str(error)}
        folder.write("model.pt2", content)
        return {}

    def _write_size(self, fraction: float, network: nn.Module) -> str:
        """A folder with its saved form and, for `predict`, a `.pt2` beside it."""
        save(network, self.folder.path / (name := f"model-{fraction}"))
        if self.start.dataset.corpus:
            return name
        try:
            content, _ = exported(network, self.start, "pt2")
        except UserError:  # as for the result, whose cause is shown
            return name
        self.folder.write(f"{name}.pt2", content)
        return f"{name}.pt2"

    def _placed(self, model: nn.Module) -> nn.Module:
        """`Hardware.place` would wait for the other ranks, which have finished."""
        model = copy_model(model, share_weights=True).to(self.hardware.device)
        for layer in model.modules():
            if self.channels_last and isinstance(layer, nn.Conv2d):
                layer.to(memory_format=torch.channels_last)
        return model

    def _figures(self, network: Sized, model: nn.Module, latency: float) -> Result:
        distinct = {x.data_ptr(): x.nbytes for x in model.state_dict().values()}
        return {
            "params": network.params,
            "macs": network.macs,
            "bytes": sum(distinct.values()),
            "latency_ms": latency,
            **self.held_out.scores(model, network.score),
            "widths": network.widths,
        }

    def _size_figures(self, model: nn.Module, latency: float) -> Result:
        counts = {"params": count_params(model), "macs": count_macs(model, self.timed)}
        return {**counts, "latency_ms": latency, **self.held_out.scores(model)}

    def _verdict(self, found: CompressResult) -> Result | None:
        if (verdict := found.verdict) and self.held_out.own_score():
            name = MEASURES[MAIN[self.start.dataset.predicts]].name
            verdict = replace(verdict, measure=name, samples=self.held_out.samples["validation"])
        return asdict(verdict) if verdict else None

    def _add_onnx(self, found: CompressResult, result: Result) -> None:
        """The dense model's own file is the one to beat, so it is made, but not kept."""
        files, figures = [], []
        try:
            pairs = (found.model, result), (found.dense.model, result["dense"])
            for model, own in pairs[: 1 + (found.dense.model is not found.model)]:
                content, described = exported(model, self.start, "onnx", self.settings.quantize)
                file = OnnxModule(content)
                own["onnx"] = described | self._file_scores(file)
                if own is result:
                    self.folder.write("model.onnx", content)
                files.append(file)
                figures.append(own["onnx"])
        except UserError as error:  # no reason to lose the run
            result["dense_onnx_error" if files else "onnx_error"] = str(error)
        call = self.timed.map(lambda tensor: tensor.cpu().contiguous())
        for own, time in zip(figures, milliseconds(files, call) if files else [], strict=True):
            own["latency_ms"] = time

    def _file_scores(self, file: nn.Module) -> Result:
        for split in reversed(self.held_out.splits):  # the test data, if there are any
            loader = self.held_out.loader(unscaled(self.start.dataset), split)
            return {f"{split}_{name}": value for name, value in score(file, loader).items()}
        return {}
