"""Torch-Pruning at its best: gradual, and with our optimisers, schedule and distillation."""

import copy
from functools import partial
from itertools import islice, product

import torch
import torch_pruning
from torch import func, nn

from bayesnas.bayes.budget import Limit
from bayesnas.compress.distil import Distillation
from bayesnas.compress.whiten import whitened
from bayesnas.engine.descent import Descent, cosine, sgd, trainable
from bayesnas.engine.trainer import Stage, Trainer
from bayesnas.graph.cost import count_macs
from bayesnas.kernels.substitutes import substitutes_for
from bayesnas.task import Task
from tools.benchmarks.compress_clock import TimedTrainer

SCORES = {
    "L2": torch_pruning.importance.GroupMagnitudeImportance,
    "Taylor": torch_pruning.importance.GroupTaylorImportance,
    "Hessian": torch_pruning.importance.GroupHessianImportance,
}
VARIANTS = list(product(SCORES, ("global", "uniform")))
STEPS, KEPT_A_STEP = 400, 0.985


class Peer:
    """`settings.budget.macs` is a count. Under a `watch` without an allowance it trains for the
    epochs. As ours is, its first cut is made before any step.
    """

    def __init__(self, model, batches, settings, hardware, variant, watch):
        self.model, self.batches, self.settings = copy.deepcopy(model), batches, settings
        self.score, ranking = variant
        self.example, self._watch = next(iter(batches))[0][:2], watch
        modules = list(self.model.to(hardware.device).modules())
        self.pruner = torch_pruning.pruner.BasePruner(
            self.model,
            self.example,
            SCORES[self.score](),
            global_pruning=ranking == "global",
            pruning_ratio=1,
            iterative_steps=STEPS,
            iterative_pruning_ratio_scheduler=_fine_steps,
            ignored_layers=modules[-1:],
            round_to=settings.multiple if (settings.multiple or 1) > 1 else None,
        )
        self._teacher, self._descent = copy.deepcopy(model).eval(), None
        hardware.place(self._teacher)
        timed = Trainer if watch.allowance is None else partial(TimedTrainer, watch=watch)
        self.trainer = timed(self.model, batches, settings, hardware)

    def run(self):
        trainer, settings = self.trainer, self.settings
        dense, limit = self._macs(), Limit("macs", None, None, settings.budget.macs, geometric=True)
        for cycle in range(settings.cycles):
            if cycle:
                progress = cycle / (settings.cycles - 1)
                trainer.train(round(progress * (1 - settings.finetune) * trainer.total))
            trainer.seed(2, cycle)
            self.cut(limit.scheduled(dense, (cycle + 1) / settings.cycles))
        trainer.train()
        return self.model

    def cut(self, macs):
        """The library takes a share of the channels, which we find in small steps. Someone who
        knew that share would need one step, so only the first is timed.
        """
        removals = {name: [] for name, _ in self.model.named_parameters()}
        if self._macs() > macs:
            self._fill_gradients()
            self._step(removals)
        with self._watch.paused():
            while self._macs() > macs and self.pruner.current_step < STEPS:
                self._step(removals)
            momenta = self._descent.momenta() if self._descent else {}
            kept = {name: _without(momentum, removals[name]) for name, momentum in momenta.items()}
        self.trainer.hardware.place(self.model)
        self.trainer.follow(lambda name, _: kept[name]) if self._descent else self._begin()

    def _begin(self):
        trainer, settings, batches = self.trainer, self.settings, self.batches
        task, samples = Task().softened(settings.softening), len(batches) * batches.batch_size
        taught = Distillation(self.model, self._teacher, task, batches, settings.distil, samples)
        self._descent = Descent(trainable(self.model), self._optimizer(), cosine(0, trainer.total))
        context = substitutes_for(self.model, autocast=trainer.hardware.mixed)
        trainer.begin(Stage(taught.batches, taught, [self._descent], context))

    def _step(self, removals):
        """Notes the axis and the indices that each parameter loses."""
        names = {module: name for name, module in self.model.named_modules()}
        for group in self.pruner.step(interactive=True):
            for dependency, indices in group:
                if (module := dependency.target.module) not in names:
                    continue
                axis = 0 if self.pruner.DG.is_out_channel_pruning_fn(dependency.handler) else 1
                for name, parameter in module.named_parameters(names[module], recurse=False):
                    if axis < parameter.dim():
                        removals[name].append((axis, list(indices)))
            group.prune()

    def _optimizer(self):
        if not self.settings.whiten:
            return sgd(self.settings)
        return whitened(self.settings, self.trainer.total)

    def _macs(self):
        return count_macs(self.model, self.example)

    def _fill_gradients(self):
        """Both scores read `.grad`: the gradient, or the mean of each sample's squared one."""
        if self.score == "L2":
            return
        model = self.model.eval()
        weights = {name: weight.detach() for name, weight in model.named_parameters()}

        def loss(weights, inputs, targets):
            return nn.functional.cross_entropy(
                func.functional_call(model, weights, inputs), targets
            )

        totals = {name: torch.zeros_like(weight) for name, weight in weights.items()}
        count = -(-self.settings.curvature_samples // self.batches.batch_size)
        for inputs, targets in islice(self.batches, count):
            if self.score == "Taylor":
                parts = func.grad(loss)(weights, inputs, targets)
            else:
                # The library's own accumulator keeps only the last sample, so it is not used.
                each = func.vmap(func.grad(loss), (None, 0, 0))
                grads = each(weights, inputs.contiguous()[:, None], targets[:, None])
                parts = {name: grad.square_().mean(0) for name, grad in grads.items()}
            for name, part in parts.items():
                totals[name] += part / count
        for name, weight in model.named_parameters():
            weight.grad = totals[name]


def _without(tensor, removals):
    for axis, indices in removals:
        stays = torch.ones(tensor.shape[axis], dtype=torch.bool, device=tensor.device)
        stays[indices] = False
        tensor = tensor.index_select(axis, stays.nonzero()[:, 0])
    return tensor


def _fine_steps(ratio, steps):
    return [ratio * (1 - KEPT_A_STEP**step) for step in range(steps + 1)]
