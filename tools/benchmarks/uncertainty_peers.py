"""Ways to uncertainty, each of which trains the same network.

A method takes `(model, problem, settings, knob)`, and returns a function from a scale to
a sampler of outputs.
"""

import math
from dataclasses import replace
from functools import partial

import torch
from torch import func, nn

from bayesnas.engine.descent import Descent, cosine, sgd, trainable
from bayesnas.engine.hardware import Hardware
from bayesnas.engine.trainer import Stage, Trainer
from bayesnas.task.likelihoods import Gaussian
from bayesnas.uncertainty import Posterior, laplace
from bayesnas.uncertainty.settings import LaplaceSettings

DRAWS = 32
FIRST_DEVIATION = 0.01


def by_laplace(model, task, settings, weight_decay, covariance=None):
    settings = replace(settings, weight_decay=weight_decay)
    Trainer(model, task.train, settings, Hardware(settings), task.objective).train()
    posterior = laplace(
        model, task.train, task.validation, loss=settings.loss, scale=0, covariance=covariance
    )
    return lambda scale: replace(posterior, scale=scale, draws=DRAWS).sample


def by_dropout(model, task, settings, rate):
    """Gal and Ghahramani's: dropout before each linear layer but the first."""
    layers, dropouts = [], []
    for layer in model:
        if isinstance(layer, nn.Linear) and any(isinstance(x, nn.Linear) for x in layers):
            dropouts.append(nn.Dropout(rate))
            layers.append(dropouts[-1])
        layers.append(layer)
    model = nn.Sequential(*layers)
    Trainer(model, task.train, settings, Hardware(settings), task.objective).train()

    def at(scale):
        @torch.no_grad()
        def outputs(batch):
            variance = scale * rate / (1 - rate)  # of a mask
            for dropout in dropouts:
                dropout.p = variance / (1 + variance)
            return torch.stack([batch.run(model) for _ in range(DRAWS if scale else 1)])

        return outputs

    return at


def by_mean_field(model, task, settings, kl_weight):
    """Blundell et al.'s Bayes by Backprop, with each tensor's prior variance at its optimum."""
    network = MeanField(model)
    settings = replace(settings, weight_decay=0)  # the prior does that
    trainer = Trainer(network, task.train, settings, Hardware(settings), task.objective)

    def objective(batch):
        figures, weight = trainer.figures(batch), kl_weight / task.samples
        # A squared error is the likelihood's loss, times the noise's variance.
        if isinstance(task.objective.likelihood, Gaussian):
            weight = weight * 2 * figures.loss.detach() / batch.targets[0].numel()
        return figures._replace(loss=figures.loss + weight * network.divergence())

    trainer.hardware.place(network)
    decay, deviations = cosine(0, trainer.total), trainable(network.log_deviations, "log")
    # Under SGD at the weights' rate the deviations would stay where they start.
    descents = [
        Descent(trainable(model), sgd(settings), decay),
        Descent(deviations, partial(torch.optim.Adam, lr=0.02), decay),
    ]
    trainer.begin(Stage(task.train, objective, descents))
    trainer.train()
    variances = {name: (2 * log).exp().detach() for name, _, log in network.parts()}
    return lambda scale: (
        Posterior(model.eval(), variances, task.objective, scale, draws=DRAWS).sample
    )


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


DECAYS, TOLERANCE = (1e-4, 5e-4, 2e-3), LaplaceSettings().tolerance
by_diagonal = partial(by_laplace, covariance="diagonal")
# With the values of its one knob that each may try, and the nats that it gives up for width.
METHODS = {
    "Laplace": (by_laplace, DECAYS, TOLERANCE),
    "diagonal, likeliest scale": (by_diagonal, DECAYS, 0),
    "diagonal": (by_diagonal, DECAYS, TOLERANCE),
    "MC dropout": (by_dropout, (0.01, 0.05, 0.2), TOLERANCE),
    "mean-field VI": (by_mean_field, (0.01, 0.1, 1.0), TOLERANCE),
}
