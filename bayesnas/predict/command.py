"""From a finished run to scores, to a table of predictions, or to masks."""

import json
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from bayesnas.data.loader import Loader
from bayesnas.data.scores import score
from bayesnas.deploy.formats import ABOUT
from bayesnas.engine.hardware import Hardware
from bayesnas.errors import UserError
from bayesnas.predict.archive import Exported, load_model
from bayesnas.predict.inputs import labelled, unlabelled
from bayesnas.predict.scored_data import read_as_run
from bayesnas.predict.segmentation import write_masks
from bayesnas.predict.settings import PredictCommand
from bayesnas.predict.table import Row, answers, as_csv, header
from bayesnas.predict.text_run import TextRun
from bayesnas.runs.folder import RunFolder
from bayesnas.runs.origin import folder_of
from bayesnas.settings import Training
from bayesnas.uncertainty import stored
from bayesnas.uncertainty.posterior import Posterior
from bayesnas.uncertainty.predictions import Classes

MOST_MASKS = 8  # in a batch: each has logits for every pixel


def run(settings: PredictCommand) -> None:
    if settings.run is None:
        raise UserError("run is missing: give run=RUN, the folder of a train or compress run.")
    out = Path(settings.out).expanduser() if settings.out else None
    if out and (out.exists() or not out.parent.is_dir()):
        raise UserError(f"out={out} must be a new file, in a folder that exists.")
    path, device = (
        Path(settings.run).expanduser(),
        Hardware(Training(device=settings.device)).device,
    )
    given = settings.files if isinstance(settings.files, list) else [settings.files]
    files = None if settings.files is None else [str(file) for file in given]
    answer = _for_texts if (path / ABOUT).is_file() else _for_tensors
    if (found := answer(path, files, settings, device)) is None:
        return
    if isinstance(found, dict):
        text, encoding = json.dumps(found, indent=2) + "\n", "utf-8"
    else:
        text, encoding = as_csv(found), "utf-8-sig"  # Excel needs the byte order mark to read UTF-8
    if out is None:
        print(text, end="")
    else:
        _beside(out, settings).write(out.name, text.encode(encoding, "backslashreplace"))


def _for_texts(
    path: Path, files: list[str] | None, settings: PredictCommand, device: torch.device
) -> dict[str, float] | Iterator[Row] | None:
    if settings.posterior:
        raise UserError(f"{path} has no posterior, as it is a run on texts: drop posterior=.")
    run = TextRun.read(path, device)
    return run.scores(settings) if files is None else run.table(files, settings)


def _for_tensors(
    path: Path, files: list[str] | None, settings: PredictCommand, device: torch.device
) -> dict[str, float] | Iterator[Row] | None:
    """Masks are written here, and leave nothing to print."""
    exported, folder = load_model(path), folder_of(path)
    model: nn.Module = exported.model.to(device)
    if settings.posterior:
        model = _Averaged(stored.read(folder, model, exported.parameters))
    segments = exported.predicts == "masks"
    size = min(settings.batch_size, MOST_MASKS) if segments else settings.batch_size
    if files is None:
        dataset = labelled(exported, settings, folder)
        return score(model, Loader(dataset, dataset.train, size, device))
    groups = unlabelled(exported, files, read_as_run(settings.dataset, folder))
    loaders = ((names, Loader(data, data.train, size, device)) for names, data in groups)
    if not segments:
        return _table(model, exported, loaders)
    if not settings.out:
        raise UserError("Masks are files: give out=, a new folder for them.")
    (names, loader), *others = loaders
    if others or not Path(names[0]).is_file():
        raise UserError("Masks are made for image files, and files= has others.")
    out = Path(settings.out).expanduser()
    _beside(out, settings).write_folder(out.name, partial(write_masks, model, names, loader))
    return None


def _table(
    model: nn.Module, exported: Exported, loaders: Iterator[tuple[list[str], Loader]]
) -> Iterator[Row]:
    yield ["file", *header(exported.predicts, exported.classes)]
    for names, loader in loaders:
        yield from ([name, *row] for name, row in zip(names, answers(model, loader), strict=True))


def _beside(out: Path, settings: PredictCommand) -> RunFolder:
    return RunFolder("predict", replace(settings, out=str(out.parent)))


class _Averaged(nn.Module):
    def __init__(self, posterior: Posterior) -> None:
        super().__init__()
        self.posterior = posterior

    def forward(self, inputs: Tensor) -> Tensor:
        prediction = self.posterior.predict(inputs)
        assert isinstance(prediction, Classes)
        return prediction.logits
