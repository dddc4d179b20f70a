"""The model and the data that a command names."""

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import safetensors
import torch
from torch import Tensor, nn

from bayesnas.compress.command_settings import CompressCommand
from bayesnas.compress.probe import Hits, Probe
from bayesnas.compress.scaling import (
    Scaling,
    fitting_scaling,
    gives_standardised,
    pretrained_scaling,
    target_scale,
)
from bayesnas.compress.starting_point import StartingPoint
from bayesnas.compress.transfer import Transfer
from bayesnas.data.dataset import Dataset
from bayesnas.data.framing import Framing
from bayesnas.data.load import load_dataset
from bayesnas.data.masks import for_outputs
from bayesnas.data.samples import moments
from bayesnas.errors import UserError
from bayesnas.models.blueprint import Blueprint
from bayesnas.models.description import describe_calls, describe_values
from bayesnas.models.factory import blueprint
from bayesnas.models.hugging_face import name_outputs, read_image_processor
from bayesnas.models.weights import load_weights, read_weights, weights_file
from bayesnas.predict.trained import TrainedRun
from bayesnas.runs.folder import ModelPrint
from bayesnas.runs.origin import data_of_run, inherit_data
from bayesnas.task.likelihoods import VOID

MOST_COLUMNS = 20  # that the summary names


class Sources:
    """Making one reads the inputs, and fills in the data settings of `model=run`.

    That is enough to find the run's folder. `starting_point` does the slow work.
    """

    def __init__(self, settings: CompressCommand) -> None:
        self._settings, wanted = settings, settings.model
        weights = read_weights(wanted.weights) if wanted.weights else None
        self._plan = plan = _blueprint(settings)
        # A run of revision 1 took its model and its inputs as they came, and must go on so.
        self._adapts = settings.dataset.revision > 1
        framed = self._adapts and (weights is not None or plan.trained_classes is not None)
        self.dataset = _dataset(settings, plan, Framing(**plan.framing if framed else {}))
        self._model = self._built()
        if weights is not None:
            load_weights(self._model, weights, str(wanted.weights))
        classes = self.dataset.classes
        self._trained = weights is not None or plan.trained_classes == len(classes)
        self._transfer = None
        transfers = plan.trained_classes is not None and self.dataset.predicts == "class"
        if self._adapts and transfers and wanted.kind != "run":
            self._transfer = Transfer(self._model, plan, classes)
        self.model_print = self._model_print()

    def starting_point(self, device: torch.device) -> StartingPoint:
        """Fit the inputs' scaling and a new head, on training data. Call it once."""
        settings, model = self._settings, self._model.to(device)
        new = not (self._trained or self._transfer)
        dataset = self._for_new_weights() if new else self.dataset
        probe, loss, facts = self._matched(Probe(dataset, settings.batch_size, device))
        epochs, changed = settings.dense.epochs if new else 0, new
        if self._adapts and not new:
            scaling = self._scaling(model, probe)
            probe, facts["inputs"] = probe.scaled(scaling.mean, scaling.std), scaling.name
            fitted, changed = self._transfer.adapt(probe) if self._transfer else (0, False)
            if changed:
                kept, epochs = len(dataset.classes) - fitted, settings.dense.epochs or 0
                facts["head"] = f"{kept} classes kept their pretrained rows, {fitted} were fitted"
            if not fitted and dataset.predicts == "class":
                _check_better_than_chance(model, probe, scaling)
        dataset, processor = probe.dataset, None
        if columns := dataset.columns:
            facts["columns"] = ", ".join(columns[:MOST_COLUMNS]) + ", ..." * (
                len(columns) > MOST_COLUMNS
            )
        if dataset.predicts == "values" and (new or gives_standardised(model, probe)):
            dataset = replace(dataset, target_scale=target_scale(dataset))
            facts["targets"] = "standardised; the exported files give them in their own unit"
        if settings.model.kind == "hf":
            processor = read_image_processor(str(settings.model.name))
            if changed:
                name_outputs(model.config, dataset.classes)
        return StartingPoint(model.cpu(), dataset, loss, epochs, not changed, facts, processor)

    def _matched(self, probe: Probe) -> tuple[Probe, str, dict[str, str]]:
        """Refuse outputs that do not fit the targets. With masks, they decide classes and loss."""
        dataset, loss = probe.dataset, self._settings.loss
        outputs = probe.logits(self._model, probe.first(2)).shape[1]
        if dataset.predicts != "masks":
            if outputs != (count := len(dataset.classes)):
                parts = "classes" if dataset.predicts == "class" else "targets a sample"
                raise UserError(
                    f"The model has {outputs} outputs, but the data have {count} {parts}."
                )
            return probe, loss, {}
        dataset, ignored = for_outputs(dataset, outputs)
        splits = filter(None, (dataset.train, dataset.validation))
        if outputs == 1 and any(split.targets.eq(VOID).any() for split in splits):
            raise UserError("A model with one output cannot ignore pixels: give it two.")
        facts = {"images": f"resized to {dataset.shape[2]} x {dataset.shape[1]} pixels"}
        if ignored is not None:
            facts["ignored"] = f"the label {ignored}, as the model has no output for it"
        return replace(probe, dataset=dataset), "bce" if outputs == 1 else "cross_entropy", facts

    def _built(self) -> nn.Module:
        torch.manual_seed(self._settings.seed)
        return self._plan.build(self.dataset.shape, len(self.dataset.classes))

    def _model_print(self) -> ModelPrint:
        model, given = self._model, ""
        if self._trained or self._transfer:
            # A head that is yet to be fitted is random, and its last bits depend on the processor.
            state = self._transfer.pretrained_weights() if self._transfer else model.state_dict()
            given = hashlib.sha256(weights_file(state)).hexdigest()
        if self._settings.model.kind != "own":
            return ModelPrint(given)
        built = describe_calls(model, self.dataset.shape)
        if not self._trained:
            twin = self._built()
            describe_calls(twin, self.dataset.shape)  # which gives lazy layers their tensors
            built += describe_values(model.state_dict(), twin.state_dict())
        return ModelPrint(given, built, partial(_taught_by, model.state_dict()))

    def _for_new_weights(self) -> Dataset:
        """A convolution along a row treats all its places alike: that is a signal, not a table."""
        dataset, wanted = self.dataset, self._settings.model
        convolves = any(isinstance(layer, nn.Conv1d) for layer in self._model.modules())
        if dataset.mean.ndim == 1 or not convolves or wanted.mean or wanted.std:
            return dataset
        mean, std = moments(dataset.train.inputs)
        return replace(dataset, mean=mean, std=std)

    def _scaling(self, model: nn.Module, probe: Probe) -> Scaling:
        wanted, mean, std = self._settings.model, self.dataset.mean, self.dataset.std
        if wanted.mean or wanted.std:
            return Scaling("as model.mean and model.std say", mean, std)
        if self._plan.mean is not None:
            usual = Scaling("standardised as the model's weights were trained", mean, std)
        elif mean.ndim > 1 or len(self.dataset.shape) == 1:
            usual = Scaling("each column standardised", mean, std)
        else:
            usual = Scaling("standardised by the data's mean and deviation", mean, std)
        if wanted.weights:
            return fitting_scaling(model, probe, usual)
        return pretrained_scaling(probe, usual) if self._transfer else usual


def _blueprint(settings: CompressCommand) -> Blueprint:
    wanted = settings.model
    if wanted.kind == "run":
        return _trained_cells(settings)
    pretrained = wanted.pretrained and not wanted.weights
    arguments, side = wanted.arguments or {}, settings.dataset.size
    return blueprint(wanted.kind, wanted.name, arguments, pretrained=pretrained, side=side)


def _dataset(settings: CompressCommand, plan: Blueprint, framing: Framing) -> Dataset:
    data, wanted = settings.dataset, settings.model
    if data.name is None:
        raise UserError(f"model={wanted.kind} has no usual data set: give dataset=NAME.")
    dataset = load_dataset(
        data,
        settings.data_root,
        shape=plan.shape,
        mean=plan.mean,
        std=plan.std,
        framing=framing,
        loss=settings.loss,
    )
    mean = _moment("mean", wanted.mean, dataset.mean)
    return replace(dataset, mean=mean, std=_moment("std", wanted.std, dataset.std))


def _moment(name: str, given: list[float] | None, usual: Tensor) -> Tensor:
    if given is None:
        return usual
    if len(given) == len(usual):
        return torch.tensor(given)
    if len(given) == usual.numel():
        return torch.tensor([given])
    parts = "columns" if usual.ndim > 1 else "channels"
    raise UserError(f"model.{name} needs a number for each of {usual.numel()} {parts}.")


def _check_better_than_chance(model: nn.Module, probe: Probe, scaling: Scaling) -> None:
    samples, classes = probe.balanced(), probe.dataset.classes
    logits = probe.logits(model, samples)
    if not logits.isfinite().all():
        raise UserError("The model's outputs are not finite: check its weights for NaNs.")
    if not (hits := Hits.of(logits, samples.targets)).beat_chance:
        order = ", ".join(classes[:5]) + (", ..." if len(classes) > 5 else "")
        raise UserError(
            f"The dense model is no better than chance, so it cannot teach: {hits} "
            f"(inputs: {scaling.name}). Check that its weights were "
            f"trained on these classes, in this order ({order}), or give the model.mean and "
            "model.std that they were trained with."
        )


def _taught_by(state: Mapping[str, Tensor], folder: Path) -> bool:
    """Whether the dense model in an older run's checkpoint, if it has one, has these shapes."""
    try:
        with safetensors.safe_open(folder / "checkpoint.safetensors", "pt") as file:
            names = [key for key in file.keys() if key.startswith("teacher.")]  # noqa: SIM118
            shapes = {key.partition(".")[2]: file.get_slice(key).get_shape() for key in names}
    except (safetensors.SafetensorError, OSError):
        return True
    shared = shapes.keys() & state.keys()
    return not shapes or (bool(shared) and all(shapes[k] == list(state[k].shape) for k in shared))


def _trained_cells(settings: CompressCommand) -> Blueprint:
    """The network in the folder of a finished `bayesnas.train`."""
    if settings.model.name is None:
        raise UserError("model=run needs model.name, the folder of a finished bayesnas.train.")
    folder = Path(settings.model.name).expanduser()
    run = TrainedRun.load(folder)
    earlier, root = data_of_run(folder)
    settings.dataset.name = settings.dataset.name or earlier.name
    settings.dataset = inherit_data(settings.dataset, str(folder))
    if (settings.dataset.name, settings.dataset.path) == (earlier.name, earlier.path):
        # Under other rules, samples that the network was trained on could be held out.
        settings.dataset.revision = min(settings.dataset.revision, earlier.revision)
    settings.data_root = settings.data_root or root
    shape = run.architecture.input_shape
    return Blueprint(lambda *_: run.network(), shape, run.mean, run.std, len(run.classes))
