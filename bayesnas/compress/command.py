"""A compression from a named model to a run folder."""

from dataclasses import replace
from functools import partial

from torch import nn

from bayesnas.compress.command_settings import CompressCommand
from bayesnas.compress.held_out_data import HeldOutData
from bayesnas.compress.latency_limit import timed_batch
from bayesnas.compress.outcome import Storing
from bayesnas.compress.pipeline import Compression
from bayesnas.compress.result import CompressResult
from bayesnas.compress.sources import Sources
from bayesnas.compress.summary import summarise
from bayesnas.compress.text_sources import TextSources
from bayesnas.data.dataset import Augmentation, Dataset
from bayesnas.data.loader import make_loaders
from bayesnas.data.masks import MaskTraining
from bayesnas.data.text_loader import TextTraining
from bayesnas.deploy.capture import capture
from bayesnas.deploy.portable import portable
from bayesnas.engine.hardware import Hardware
from bayesnas.engine.observer import Observer
from bayesnas.engine.workload import Customs
from bayesnas.runs.execute import Result, execute
from bayesnas.runs.folder import RunFolder
from bayesnas.task import Batches
from bayesnas.uncertainty.calibration import calibrate


def run(settings: CompressCommand) -> None:
    sources = (TextSources if settings.dataset.name == "text" else Sources)(settings)
    folder = RunFolder("compress", settings, sources.dataset.fingerprint, sources.model_print)

    hardware = Hardware(settings)
    start = sources.starting_point(hardware.device)
    model, dataset = start.model, start.dataset
    staged = replace(settings, dense=replace(settings.dense, epochs=start.dense_epochs))
    trains = settings.epochs != 0 or start.dense_epochs != 0
    held_out = HeldOutData(model, dataset, settings.batch_size, hardware.device, trains)
    validation, score = held_out.loaders.get("validation"), held_out.own_score()
    batches = _training_batches(dataset, settings, hardware)
    customs = Customs(start.loss, validation=validation, score=score)
    compression = Compression(model, batches, staged, hardware, customs)
    timed = timed_batch(compression.work, settings)
    if folder.result() is None and dataset.corpus is None:
        # `predict` needs the model.pt2 of such a run.
        capture(portable(model), timed.map(lambda tensor: tensor.cpu().contiguous()))

    def work(observer: Observer) -> CompressResult:
        observer.wants_scores = not held_out.costly
        return compression.run(observer)

    def calibration(found: CompressResult) -> Result:
        if dataset.predicts != "class" or dataset.corpus:
            return {}
        loaders = make_loaders(dataset, settings.batch_size, hardware)
        epochs, network = compression.trainer.total // len(batches), found.model.to(hardware.device)
        return calibrate(network, loaders, folder, found.macs, epochs, settings.calibration)

    channels_last = _is_channels_last(compression.work.model)
    store = Storing(folder, settings, start, held_out, hardware, timed, channels_last)
    execute(folder, hardware, work, store, partial(summarise, folder, settings), calibration)


def _training_batches(dataset: Dataset, settings: CompressCommand, hardware: Hardware) -> Batches:
    if dataset.corpus:
        return TextTraining(dataset, settings.batch_size, hardware)
    if dataset.predicts != "masks":
        return make_loaders(dataset, settings.batch_size, hardware, cutout=settings.cutout).train
    plain = replace(dataset, augmentation=Augmentation())
    loaders = make_loaders(plain, settings.batch_size, hardware, cutout=settings.cutout)
    return MaskTraining(loaders.train, dataset.augmentation.flip)


def _is_channels_last(model: nn.Module) -> bool:
    convolutions = (layer for layer in model.modules() if isinstance(layer, nn.Conv2d))
    return any(not layer.weight.is_contiguous() for layer in convolutions)
