"""Seeded small models and made-up data, in all the conditions that users bring."""

import random
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from bayesnas.search import Choice

KINDS = ("mlp", "cnn", "rnn", "transformer")
SCALES = (1e-3, 1e-2, 1.0, 1.0, 1e2, 1e3)
SAMPLES = (50, 50, 200, 200, 1000, 1000, 5000, 5000, 5000, 50_000)
STEPS, FEATURES, CLASSES, WIDTH, TEST_SAMPLES = 6, 6, 5, 32, 4000


@dataclass(frozen=True)
class Conditions:
    seed: int
    kind: str
    classifies: bool
    adam: bool
    norms: bool
    input_scale: float
    target_scale: float
    samples: int
    batch: int
    ordered: bool

    @staticmethod
    def drawn(seed):
        draw = random.Random(seed).choice
        classifies, adam, norms, ordered = (draw([False, True]) for _ in range(4))
        samples = SAMPLES[seed // len(KINDS) % len(SAMPLES)]
        batch = draw([1, 4, 16] if samples == 50 else [16, 32] if samples < 5000 else [64, 128])
        scales = draw(SCALES), 1.0 if classifies else draw(SCALES)
        kind = KINDS[seed % len(KINDS)]
        return Conditions(seed, kind, classifies, adam, norms, *scales, samples, batch, ordered)

    def __str__(self):
        task = "classes" if self.classifies else f"targets x{self.target_scale:g}"
        words = [self.kind, "norms" * self.norms, task, f"inputs x{self.input_scale:g}"]
        words += [f"{self.samples:,} in {self.batch}s", "sorted" * self.ordered]
        return ", ".join(filter(None, words))

    @property
    def loss(self):
        return "cross_entropy" if self.classifies else "mse"

    def data(self):
        """Training and test pairs at unit scale. A random network gives the targets."""
        torch.manual_seed(self.seed)
        inputs = torch.randn(self.samples + TEST_SAMPLES, STEPS, FEATURES)
        inputs += torch.randn(len(inputs), 1, FEATURES)
        hidden = (inputs @ torch.randn(FEATURES, 8) / 3).tanh().mean(1)
        values = hidden @ torch.randn(8, CLASSES)
        values = (values - values.mean(0)) / values.std(0) + 0.2 * torch.randn_like(values)
        targets = values.argmax(1) if self.classifies else values[:, :1]
        return zip(
            inputs.split([self.samples, TEST_SAMPLES]),
            targets.split([self.samples, TEST_SAMPLES]),
            strict=True,
        )

    def scaled(self, inputs, targets):
        return (
            inputs * self.input_scale,
            targets if self.classifies else targets * self.target_scale,
        )

    def loader(self, inputs, targets):
        order = targets.flatten().argsort() if self.ordered else torch.arange(len(inputs))
        data = TensorDataset(inputs[order], targets[order])
        return DataLoader(data, self.batch, shuffle=not self.ordered)

    @torch.no_grad()
    def errors(self, model, inputs, targets):
        """Of each sample: 0 or 1, or the squared error at unit scale."""
        outputs = model.eval()(inputs)
        if self.classifies:
            return (outputs.argmax(1) != targets).double()
        return ((outputs - targets) / self.target_scale).double().square().flatten()


class Small(nn.Module):
    """With `choices`, a `Choice` stands before the head."""

    def __init__(self, conditions, choices=False):
        super().__init__()
        self.kind = kind = conditions.kind

        def norm(layer):
            return layer(WIDTH) if conditions.norms else nn.Identity()

        self.first = nn.Linear(FEATURES * STEPS ** (kind == "mlp"), WIDTH)
        if kind == "mlp":
            layers = norm(nn.BatchNorm1d), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU()
            self.body = nn.Sequential(*layers)
        elif kind == "cnn":
            layers = nn.ReLU(), nn.Conv1d(WIDTH, WIDTH, 3), norm(nn.BatchNorm1d), nn.ReLU()
            self.body = nn.Sequential(norm(nn.BatchNorm1d), *layers)
        elif kind == "rnn":
            self.body = (nn.GRU if conditions.seed % 8 < 4 else nn.LSTM)(
                WIDTH, WIDTH, batch_first=True
            )
        else:
            options = {"batch_first": True, "norm_first": conditions.norms}
            self.body = nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, 0.0, **options)
        self.middle = norm(nn.BatchNorm1d) if kind == "rnn" else nn.Identity()
        self.choice = nn.Identity()
        if choices:
            deep = nn.Sequential(
                nn.Linear(WIDTH, 2 * WIDTH), nn.ReLU(), nn.Linear(2 * WIDTH, WIDTH)
            )
            self.choice = Choice({"linear": nn.Linear(WIDTH, WIDTH), "deep": deep})
        self.head = nn.Linear(WIDTH, CLASSES if conditions.classifies else 1)

    def forward(self, x):
        if self.kind == "mlp":
            x = self.body(self.first(x.flatten(1)))
        elif self.kind == "cnn":
            x = self.body(self.first(x).mT).mean(2)
        elif self.kind == "rnn":
            x = self.body(self.first(x))[0][:, -1]
        else:
            x = self.body(self.first(x)).mean(1)
        return self.head(self.choice(self.middle(x)))


def fit(model, optimizer, inputs, targets, steps, batch=64):
    """Plain training along a cosine, with the gradient clipped."""
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    model.train()
    for _ in range(steps):
        rows = torch.randint(len(inputs), (batch,))
        outputs, wanted = model(inputs[rows]), targets[rows]
        is_value = wanted.is_floating_point()
        loss = (
            functional.mse_loss(outputs, wanted) / 2
            if is_value
            else functional.cross_entropy(outputs, wanted)
        )
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 5.0)
        optimizer.step()
        schedule.step()
    return model.eval()


def trained(conditions, inputs, targets):
    """On data at unit scale, after which the scalers are folded into its first and last layer."""
    model = Small(conditions)
    parameters = model.parameters()
    optimizer = (
        torch.optim.AdamW(parameters, 3e-3)
        if conditions.adam
        else torch.optim.SGD(parameters, 0.03, 0.9, weight_decay=1e-4)
    )
    fit(model, optimizer, inputs, targets, min(200 + len(inputs) // 10, 1000))
    with torch.no_grad():
        model.first.weight /= conditions.input_scale
        for tensor in model.head.parameters():
            tensor *= conditions.target_scale
    return model
