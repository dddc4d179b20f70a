"""From a model and batches to a smaller model."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import nn

from bayesnas.compress.cycles import CuttingCycle, UnitCycle, WeightCycle
from bayesnas.compress.distil import Distiller
from bayesnas.compress.drawing import draw_widths
from bayesnas.compress.limits import limits_of
from bayesnas.compress.settings import CompressSettings
from bayesnas.compress.subject import Subject
from bayesnas.engine.fit import check_fit
from bayesnas.engine.hardware import Hardware
from bayesnas.engine.observer import CycleReport, Observer
from bayesnas.engine.trainer import Batches, check_batches
from bayesnas.graph.prunable import Prunable


@dataclass
class Sized:
    """A trainable network, in eval mode. `widths` has each layer's outputs; 0 once it is gone."""

    model: nn.Module
    params: int
    macs: int
    widths: dict[str, int]


@dataclass
class CompressResult(Sized):
    dense: Sized
    zeros: int  # weights that are zero but could not be cut out; `params` counts them
    left_whole: dict[str, str]  # the layers that keep all their outputs, and why
    sizes: dict[float, nn.Module]  # as they were just after their cut, without fine-tuning


def compress(model: nn.Module, batches: Batches, **settings: Any) -> CompressResult:
    """Compress a copy of a trained `model`. The keywords are the fields of `CompressSettings`.

    result = compress(model, train_loader, budget=Budget(macs=0.5), epochs=10)
    """
    checked = CompressSettings(**settings)
    with torch.random.fork_rng():
        return Compression(model, batches, checked, Hardware(checked)).run(Observer())


class Compression:
    """Making one refuses a model that cannot be captured, or a budget that cannot be met."""

    def __init__(
        self, model: nn.Module, batches: Batches, settings: CompressSettings, hardware: Hardware
    ) -> None:
        check_batches(batches)
        hardware.seed(settings.seed)
        self.example, targets = hardware.load(next(iter(batches)))
        model = copy.deepcopy(model).to(hardware.device).requires_grad_()
        check_fit(model, self.example, targets, settings.loss)
        self.network = network = Prunable(model, self.example)
        self.subject, teacher = Subject(network), copy.deepcopy(network.model)
        self.dense = self._sized(teacher)

        self.steps = round((1 - settings.finetune) * settings.epochs * len(batches))
        self.settings = settings = replace(settings, cycles=min(settings.cycles, self.steps or 1))
        self.trainer = trainer = Distiller(self.subject, teacher, batches, settings, hardware)
        self.cycle: CuttingCycle
        if settings.lambda_ is None:
            limits = limits_of(network, model, self.example, settings, hardware)
            self.cycle = UnitCycle(trainer, self.subject, limits, settings)
        else:
            self.cycle = WeightCycle(trainer, self.subject, settings)

    def run(self, observer: Observer, validation: Batches | None = None) -> CompressResult:
        trainer, settings, start = self.trainer, self.settings, self.trainer.dense_steps
        trainer.observer = observer
        self.cycle.resume()

        self._use_gates(settings.dense.noise)
        self._train_until(start, validation, trainer.train)
        if trainer.step == start and not self.cycle.done:
            trainer.appoint(self.network.model)

        self._use_gates(settings.noise, moving=settings.lambda_ is None)
        self.cycle.run(partial(self._report, validation), start + self.steps, since=start)

        self._use_gates(settings.noise)
        self._train_until(trainer.total, validation, self.cycle.finetune)
        trainer.save()
        trainer.hardware.share(self.subject.buffers())
        observer.figure(trainer.step, "widths", self._draw)
        sizes = self.cycle.snapshots.models()
        for model in self.network.model, self.dense.model, *sizes.values():
            for weight in model.parameters():  # savers expect plain strides, not channels last
                weight.data = weight.data.contiguous()
        return CompressResult(
            **vars(self._sized(self.network.model.eval())),
            dense=self.dense,
            zeros=self._zeros(),
            left_whole=self.network.left_whole,
            sizes=sizes,
        )

    def _use_gates(self, noise: float, *, moving: bool = False) -> None:
        self.subject.gating, self.subject.gate.noise = moving or noise > 0, noise
        self.subject.gate.learning = moving and self.settings.gate_lr > 0

    def _train_until(
        self, end: int, validation: Batches | None, train: Callable[[int], None]
    ) -> None:
        trainer, length = self.trainer, len(self.trainer.batches)
        while trainer.step < end:
            epoch = trainer.step // length + 1
            train(epoch * length)
            stage = "dense" if trainer.step <= trainer.dense_steps else "fine-tuning"
            scores = trainer.validate(validation)
            trainer.observer.log(f"epoch {epoch}/{trainer.total // length}: {stage}{scores}")

    def _sized(self, model: nn.Module) -> Sized:
        network = self.network
        params, macs = (int(cost(network.keep)) for cost in (network.params, network.macs))
        return Sized(model, params, macs, network.widths())

    def _zeros(self) -> int:
        return sum(int((weight == 0).sum()) for weight in self.network.layer_weights().values())

    def _draw(self) -> object:
        return draw_widths(self.dense.widths, self.network.widths())

    def _report(self, validation: Batches | None, report: CycleReport) -> None:
        observer, now = self.trainer.observer, self._sized(self.network.model)
        sizes = {"params": now.params, "macs": now.macs, "zeros": self._zeros()}
        layers = self.cycle.layers
        observer.scalars(report.step, report.pooled(list(layers.values())).scalars(list(layers)))
        observer.scalars(report.step, {f"size/{name}": size for name, size in sizes.items()})
        observer.scalars(report.step, {f"width/{name}": n for name, n in now.widths.items()})
        line = f"{now.params:,} parameters, {now.macs:,} MACs"
        line += f", {sizes['zeros']:,} zeros" if self.settings.lambda_ else ""
        observer.log(f"cycle {report.cycle}: {line}{self.trainer.validate(validation)}")
