"""Three ways to uncertainty. Each trains the same network, and has its scale tuned the same way.

A method takes `(model, training batches, settings, knob)`, and returns a function from a scale to
a sampler of outputs.
"""

import math
from dataclasses import replace

import torch
from torch import func, nn

from bayesnas.engine.hardware import Hardware
from bayesnas.engine.losses import loss_of
from bayesnas.engine.trainer import Trainer
from bayesnas.uncertainty import Posterior, laplace

DRAWS = 32
FIRST_DEVIATION = 0.01


def by_laplace(model, task, settings, weight_decay):
    settings = replace(settings, weight_decay=weight_decay)
    Trainer(model, task.train, settings, Hardware(settings)).train()
    posterior = laplace(model, task.train, task.validation, loss=settings.loss, scale=0)
    return lambda scale: replace(posterior, scale=scale, draws=DRAWS).outputs


def by_dropout(model, task, settings, rate):
    """Gal and Ghahramani's: dropout before each linear layer but the first."""
    layers, dropouts = [], []
    for layer in model:
        if isinstance(layer, nn.Linear) and any(isinstance(x, nn.Linear) for x in layers):
            dropouts.append(nn.Dropout(rate))
            layers.append(dropouts[-1])
        layers.append(layer)
    model = nn.Sequential(*layers)
    Trainer(model, task.train, settings, Hardware(settings)).train()

    def at(scale):
        @torch.no_grad()
        def outputs(inputs):
            variance = scale * rate / (1 - rate)  # of a mask
            for dropout in dropouts:
                dropout.p = variance / (1 + variance)
            return torch.stack([model(inputs) for _ in range(DRAWS if scale else 1)])

        return outputs

    return at


def by_mean_field(model, task, settings, kl_weight):
    """Blundell et al.'s Bayes by Backprop, with each tensor's prior variance at its optimum."""
    network = MeanField(model)
    settings = replace(settings, weight_decay=0)  # the prior does that
    trainer = Variational(network, task.train, settings, Hardware(settings))
    trainer.weight = kl_weight / task.samples
    # Under SGD at the weights' rate the deviations would stay where they start.
    trainer.optimizer.param_groups[0]["params"] = list(model.parameters())
    adam = torch.optim.Adam(network.log_deviations, lr=0.02)

    def move_deviations():
        adam.param_groups[0]["lr"] = 0.02 * trainer.decay
        adam.step()
        adam.zero_grad()

    trainer.train(after_step=move_deviations)
    variances = {name: (2 * log).exp().detach() for name, _, log in network.parts()}
    return lambda scale: Posterior(model.eval(), variances, scale=scale, draws=DRAWS).outputs


class MeanField(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model
        self.log_deviations = nn.ParameterList(
            torch.full_like(weight, math.log(FIRST_DEVIATION)) for weight in model.parameters()
        )

    def parts(self):
        named = zip(self.model.named_parameters(), self.log_deviations, strict=True)
        return [(name, mean, log) for (name, mean), log in named]

    def forward(self, inputs):
        drawn = {name: w + log.exp() * torch.randn_like(w) for name, w, log in self.parts()}
        return func.functional_call(self.model, drawn, inputs)

    def divergence(self):
        return sum(
            mean.numel() / 2 * (mean.square() + (2 * log).exp()).mean().log() - log.sum()
            for _, mean, log in self.parts()
        )


class Variational(Trainer):
    def objective(self, inputs, targets):
        outputs = self.model(inputs)
        loss, weight = loss_of(self.settings.loss, outputs, targets), self.weight
        if self.settings.loss == "mse":  # the loss is the likelihood's, times the noise's variance
            weight = weight * 2 * loss.detach() / targets[0].numel()
        return loss + weight * self.model.divergence(), outputs


# With the values of its one knob that each may try.
METHODS = {
    "Laplace": (by_laplace, (1e-4, 5e-4, 2e-3)),
    "MC dropout": (by_dropout, (0.01, 0.05, 0.2)),
    "mean-field VI": (by_mean_field, (0.01, 0.1, 1.0)),
}
