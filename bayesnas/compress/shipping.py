"""The files that a compression command leaves for others to run."""

import json
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor, nn

from bayesnas.compress.starting_point import StartingPoint
from bayesnas.data.dataset import Dataset
from bayesnas.data.scores import in_order
from bayesnas.deploy import ExportResult, export_bytes
from bayesnas.deploy.formats import ABOUT
from bayesnas.predict.text_run import DENSE
from bayesnas.runs.export import about_data, standardised
from bayesnas.runs.folder import RunFolder
from bayesnas.task import Batch
from bayesnas.task.outputs import main_output

PRETRAINED = "pretrained"
CALIBRATION_SAMPLES, CALIBRATION_BATCH = 128, 16


class MainOutput(nn.Module):
    """An exported network ends with it: one tensor, in the unit of the targets."""

    mean: Tensor | None
    std: Tensor | None

    def __init__(self, dataset: Dataset) -> None:
        super().__init__()
        self.flat = dataset.predicts in ("values", "labels")
        for name, moment in zip(("mean", "std"), dataset.target_scale or (None,) * 2, strict=True):
            self.register_buffer(name, None if moment is None else moment.clone())

    def forward(self, outputs: Any) -> Tensor:
        if not isinstance(outputs, Tensor):
            outputs = main_output(outputs, Batch((outputs,)))
        if self.flat:
            outputs = outputs.unsqueeze(-1).flatten(1)
        return outputs if self.mean is None or self.std is None else outputs * self.std + self.mean


def whole(model: nn.Module, dataset: Dataset) -> nn.Module:
    """As a file has it, for `unscaled` data."""
    if dataset.corpus:
        return model
    return nn.Sequential(*standardised(model, dataset).children(), MainOutput(dataset))


def unscaled(dataset: Dataset) -> Dataset:
    return replace(dataset, mean=torch.zeros(1), std=torch.ones(1), target_scale=None)


def about(dataset: Dataset) -> dict[str, Any]:
    described: dict[str, Any] = {"classes": dataset.classes, "predicts": dataset.predicts}
    described |= {"columns": list(dataset.columns)} if dataset.columns else {}
    if dataset.corpus is None:
        if dataset.target_scale:
            mean, std = (moment.tolist() for moment in dataset.target_scale)
            described["built_in_targets"] = {"mean": mean, "std": std}
        return about_data(dataset) | described
    return described | {
        "values": "text",
        "preparation": f"Encode texts with the tokenizer in the run's folder {DENSE}.",
        "data_fingerprint": dataset.fingerprint,
    }


def exported(
    model: nn.Module, start: StartingPoint, format: str, quantize: str | None = None
) -> tuple[bytes, dict[str, Any]]:
    """A file's content, and what it takes. Training samples check it, and calibrate int8."""
    dataset = start.dataset
    count = min(CALIBRATION_SAMPLES if quantize else 4, len(dataset.train.targets))
    split, cpu = dataset.train.subset(torch.arange(count)), torch.device("cpu")
    content, result = export_bytes(
        whole(model, dataset),
        in_order(unscaled(dataset), split, CALIBRATION_BATCH, cpu),
        format,
        quantize=quantize,
        loss=start.loss,
        about=about(dataset),
        any_size=dataset.predicts == "masks" or dataset.corpus is not None,
    )
    return content, _described(result)


def write_hugging_face(
    folder: RunFolder, start: StartingPoint, model: nn.Module, uniform: bool
) -> None:
    """What rebuilds the dense model without a download and, if `uniform`, the result alone."""
    dense: Any = start.model
    folder.write_folder(DENSE, dense.config.save_pretrained, start.preprocessor.save_pretrained)
    if start.dataset.corpus:
        folder.write(ABOUT, json.dumps(about(start.dataset), indent=2).encode())
    if uniform:
        small: Any = model
        folder.write_folder(PRETRAINED, small.save_pretrained, start.preprocessor.save_pretrained)


def _described(result: ExportResult) -> dict[str, Any]:
    """Without its scores, which are on training samples."""
    kept = "quantize", "bytes", "inputs", "outputs", "divergence", "float_layers", "notes"
    return {key: value for key, value in asdict(result).items() if key in kept}
