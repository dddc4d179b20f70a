"""From a finished run to scores, or to a table of predictions."""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn

from bayesnas.data.loader import Loader
from bayesnas.data.scores import probabilities, score
from bayesnas.engine.hardware import Hardware
from bayesnas.errors import UserError
from bayesnas.predict.archive import Exported, load_model
from bayesnas.predict.inputs import labelled, unlabelled
from bayesnas.predict.settings import PredictCommand
from bayesnas.predict.table import as_csv
from bayesnas.runs.folder import RunFolder
from bayesnas.runs.origin import data_of_run, folder_of
from bayesnas.settings import Training
from bayesnas.uncertainty import stored
from bayesnas.uncertainty.posterior import Posterior
from bayesnas.uncertainty.predictions import Classes


def run(settings: PredictCommand) -> None:
    if settings.run is None:
        raise UserError("run is missing: give run=RUN, the folder of a train or compress run.")
    out = Path(settings.out).expanduser() if settings.out else None
    if out and (out.exists() or not out.parent.is_dir()):
        raise UserError(f"out={out} must be a new file, in a folder that exists.")
    path = Path(settings.run).expanduser()
    exported, device = load_model(path), Hardware(Training(device=settings.device)).device
    model: nn.Module = exported.model.to(device)
    if settings.posterior:
        model = _Averaged(stored.read(folder_of(path), model, exported.parameters))
    if settings.files is None:
        dataset = labelled(exported, settings, folder_of(path))
        scores = score(model, Loader(dataset, dataset.train, settings.batch_size, device))
        text, encoding = json.dumps(scores, indent=2) + "\n", "utf-8"
    else:
        layout = settings.dataset.layout or data_of_run(folder_of(path))[0].layout
        text = as_csv(_predictions(model, exported, settings, layout, device))
        encoding = "utf-8-sig"  # Excel needs the byte order mark to read UTF-8
    if out is None:
        print(text, end="")
    else:
        beside = RunFolder("predict", replace(settings, out=str(out.parent)))
        beside.write(out.name, text.encode(encoding, "backslashreplace"))


class _Averaged(nn.Module):
    def __init__(self, posterior: Posterior) -> None:
        super().__init__()
        self.posterior = posterior

    def forward(self, inputs: Tensor) -> Tensor:
        prediction = self.posterior.predict(inputs)
        assert isinstance(prediction, Classes)
        return prediction.logits


def _predictions(
    model: nn.Module,
    exported: Exported,
    settings: PredictCommand,
    layout: str | None,
    device: torch.device,
) -> Iterator[tuple[str, str, float]]:
    paths = settings.files if isinstance(settings.files, list) else [settings.files]
    for names, dataset in unlabelled(exported, [str(path) for path in paths], layout):
        loader = Loader(dataset, dataset.train, settings.batch_size, device)
        chances, numbers = probabilities(model, loader)[0].max(1)
        classes = [exported.classes[number] for number in numbers.tolist()]
        yield from zip(names, classes, chances.tolist(), strict=True)
