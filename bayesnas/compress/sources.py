"""The model and the data that a command names."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn

from bayesnas.compress.settings import CompressCommand
from bayesnas.data.dataset import Dataset
from bayesnas.data.load import load_dataset
from bayesnas.errors import UserError
from bayesnas.models.factory import Blueprint, blueprint
from bayesnas.models.weights import load_weights, read_weights
from bayesnas.modules import evaluating
from bayesnas.predict.trained import TrainedRun
from bayesnas.runs.origin import data_of_run, inherit_data


def load_sources(settings: CompressCommand) -> tuple[nn.Module, Dataset, bool]:
    """The model, its data, and whether all of it is trained. Fills in a run's data settings."""
    wanted = settings.model
    weights = read_weights(wanted.weights) if wanted.weights else None
    if wanted.kind == "run":
        plan = _trained_cells(settings)
    else:
        pretrained = wanted.pretrained and weights is None
        arguments, side = wanted.arguments or {}, settings.dataset.size
        plan = blueprint(wanted.kind, wanted.name, arguments, pretrained=pretrained, side=side)
    if settings.dataset.name is None:
        raise UserError(f"model={wanted.kind} has no usual data set: give dataset=NAME.")
    dataset = load_dataset(
        settings.dataset, settings.data_root, shape=plan.shape, mean=plan.mean, std=plan.std
    )
    mean = _per_channel("mean", wanted.mean, dataset.mean)
    dataset = replace(dataset, mean=mean, std=_per_channel("std", wanted.std, dataset.std))
    torch.manual_seed(settings.seed)
    model = plan.build(dataset.shape, len(dataset.classes))
    if weights is not None:
        load_weights(model, weights, str(wanted.weights))
    return model, dataset, weights is not None or plan.trained_classes == len(dataset.classes)


def _per_channel(name: str, given: list[float] | None, usual: Tensor) -> Tensor:
    if given is not None and len(given) != len(usual):
        raise UserError(f"model.{name} needs a number for each of {len(usual)} channels.")
    return usual if given is None else torch.tensor(given)


def _trained_cells(settings: CompressCommand) -> Blueprint:
    """The network in the folder of a finished `bayesnas.train`."""
    if settings.model.name is None:
        raise UserError("model=run needs model.name, the folder of a finished bayesnas.train.")
    folder = Path(settings.model.name).expanduser()
    run = TrainedRun.load(folder)
    earlier, root = data_of_run(folder)
    settings.dataset.name = settings.dataset.name or earlier.name
    settings.dataset = inherit_data(settings.dataset, str(folder))
    settings.data_root = settings.data_root or root
    shape = run.architecture.network.input_shape
    return Blueprint(lambda *_: run.network(), shape, run.mean, run.std, len(run.classes))


@torch.no_grad()
def check_classes(model: nn.Module, inputs: Tensor, classes: int) -> None:
    with evaluating(model):
        outputs = model(inputs[:1]).shape[1]
    if outputs != classes:
        raise UserError(f"The model has {outputs} outputs, but the data have {classes} classes.")
