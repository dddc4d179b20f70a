"""Training from an architecture file to a run folder with the exported network."""

import shlex
from dataclasses import replace
from functools import partial

from bayesnas.data.dataset import Dataset
from bayesnas.data.load import load_dataset
from bayesnas.data.loader import make_loaders
from bayesnas.data.photos import with_photo_training
from bayesnas.data.scores import held_out_scores
from bayesnas.data.stems import stem_for
from bayesnas.engine.hardware import Hardware
from bayesnas.engine.observer import Observer
from bayesnas.errors import UserError
from bayesnas.models.architecture import Architecture
from bayesnas.runs.execute import Result, execute
from bayesnas.runs.export import export_model
from bayesnas.runs.folder import ModelPrint, RunFolder
from bayesnas.runs.origin import inherit_data
from bayesnas.runs.summary import Summary
from bayesnas.saving import save
from bayesnas.train.block_command import train_blocks
from bayesnas.train.pipeline import CellTraining
from bayesnas.train.recipes import MOBILE
from bayesnas.train.settings import TrainCommand
from bayesnas.uncertainty.calibration import calibrate
from bayesnas.uncertainty.summary import with_calibration


def run(settings: TrainCommand) -> None:
    if settings.arch is None:
        raise UserError("arch is missing: give arch=RUN/architecture.json from a search.")
    architecture = Architecture.load(settings.arch)
    settings.dataset.name = settings.dataset.name or architecture.dataset
    if settings.dataset.name is None:
        raise UserError(f"{settings.arch} names no data set: give dataset=NAME.")
    settings.dataset = inherit_data(settings.dataset, settings.arch)
    if not isinstance(architecture, Architecture):
        return train_blocks(architecture, settings)
    settings.check_classifies_images()
    settings = settings.following(architecture.recipe(), settings.dataset.name)
    photos = settings.dataset.name == "imagenet" and settings.dataset.augment
    data = replace(settings.dataset, memory=0) if photos else settings.dataset
    dataset = load_dataset(data, settings.data_root)
    layout = replace(architecture.network, input_shape=dataset.shape, classes=len(dataset.classes))
    if dataset.shape != architecture.network.input_shape:
        layout = replace(layout, stem=stem_for(dataset.shape))
    if architecture.space == "darts" and dataset.name == "imagenet" != architecture.dataset:
        layout = replace(layout, **MOBILE)
    architecture = replace(architecture, network=layout, dataset=dataset.name)
    folder = RunFolder("train", settings, dataset.fingerprint, ModelPrint(architecture.to_json()))

    hardware = Hardware(settings)
    assert settings.batch_size is not None
    loaders = make_loaders(dataset, settings.batch_size, hardware, cutout=settings.cutout)
    loaders = with_photo_training(loaders) if photos else loaders
    trainer = CellTraining(architecture, loaders.train, settings, hardware)

    def work(observer: Observer) -> Result:
        trained = trainer.run(observer, loaders.validation)
        result: Result = {"params": trained.params, "macs": trained.macs}
        return result | held_out_scores(trained.model, loaders)

    def store(result: Result) -> Result:
        folder.write("architecture.json", trainer.architecture.to_json().encode())
        save(trainer.model, folder.path)
        folder.write("model.pt2", export_model(trainer.model, dataset))
        return result

    def calibration(result: Result) -> Result:
        epochs, samples = trainer.settings.epochs, settings.calibration
        return calibrate(trainer.model, loaders, folder, result["macs"], epochs, samples)

    execute(folder, hardware, work, store, partial(_summarise, folder, dataset), calibration)


def _summarise(folder: RunFolder, dataset: Dataset, result: Result) -> Summary:
    verdict = [
        f"{split.capitalize()} accuracy: {result[f'{split}_accuracy']:.2%}."
        for split in ("validation", "test")
        if f"{split}_accuracy" in result
    ]
    verdict.append(f"Size: {result['params']:,} parameters, {result['macs']:,} MACs.")
    rows = {}
    if (balanced := result.get("test_balanced_accuracy")) is not None:
        rows["test, mean over classes"] = f"{balanced:.2%}"
    scale = "from 0 to 1" if dataset.values == "pixels" else "as in your arrays"
    shape = ", ".join(map(str, dataset.shape))
    usage = (
        "Next, classify files:\n"
        f"  python -m bayesnas.predict {shlex.quote(f'run={folder.path}')} files=PATH\n"
        "Or use it anywhere that has PyTorch:\n"
        f"  model = torch.export.load({str(folder.path / 'model.pt2')!r}).module()\n"
        f"  logits = model(images)  # floats {scale}, [batch, {shape}]"
    )
    return with_calibration(Summary(rows, usage, verdict=verdict), result)
