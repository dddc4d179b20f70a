"""Torch-Pruning at its best: gradual, and with our training loop, schedule and distillation."""

import copy
from itertools import islice, product

import torch
import torch_pruning
from torch import func, nn

from bayesnas.bayes.budget import Limit
from bayesnas.compress.distil import Distillation
from bayesnas.engine.descent import Descent, cosine, sgd, trainable
from bayesnas.engine.trainer import Stage, Trainer
from bayesnas.graph.cost import count_macs
from bayesnas.kernels.substitutes import substitutes_for
from bayesnas.task import Task

SCORES = {
    "L2": torch_pruning.importance.GroupMagnitudeImportance,
    "Taylor": torch_pruning.importance.GroupTaylorImportance,
    "Hessian": torch_pruning.importance.GroupHessianImportance,
}
VARIANTS = list(product(SCORES, ("global", "uniform")))
STEPS, KEPT_A_STEP = 400, 0.985


class Peer:
    """`settings.budget.macs` is a count."""

    def __init__(self, model, batches, settings, hardware, variant):
        self.model, self.batches, self.settings = copy.deepcopy(model), batches, settings
        self.score, ranking = variant
        self.example = next(iter(batches))[0][:2]
        self.model.to(hardware.device)
        self.pruner = torch_pruning.pruner.BasePruner(
            self.model,
            self.example,
            SCORES[self.score](),
            global_pruning=ranking == "global",
            pruning_ratio=1,
            iterative_steps=STEPS,
            iterative_pruning_ratio_scheduler=_fine_steps,
            ignored_layers=[self.model[-1]],
        )
        teacher, task = copy.deepcopy(model).eval(), Task().softened(settings.softening)
        hardware.place(teacher)
        self.taught = Distillation(self.model, teacher, task, batches, settings.distil)
        self.trainer = Trainer(self.model, batches, settings, hardware)
        self._begin()

    def run(self):
        trainer, settings = self.trainer, self.settings
        dense, limit = self._macs(), Limit("macs", None, None, settings.budget.macs, geometric=True)
        for cycle in range(1, settings.cycles + 1):
            progress = cycle / settings.cycles
            trainer.train(round(progress * (1 - settings.finetune) * trainer.total))
            if self._macs() <= (target := limit.scheduled(dense, progress)):
                continue
            trainer.seed(2, cycle)
            self._fill_gradients()
            while self._macs() > target and self.pruner.current_step < STEPS:
                self.pruner.step()
            self._begin()
        trainer.train()
        return self.model

    def _begin(self):
        """The library replaces the parameters that it cuts, so the momenta start afresh."""
        trainer, model = self.trainer, self.model
        trainer.hardware.place(model)
        descent = Descent(trainable(model), sgd(self.settings), cosine(0, trainer.total))
        context = substitutes_for(model, autocast=trainer.hardware.mixed)
        trainer.begin(Stage(self.taught.batches, self.taught, [descent], context))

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


def _fine_steps(ratio, steps):
    return [ratio * (1 - KEPT_A_STEP**step) for step in range(steps + 1)]
