"""What keeps a compression about as cheap as the training that it contains."""

import statistics
from itertools import pairwise

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader, TensorDataset

from bayesnas.compress import Budget, compress
from bayesnas.compress.lessons import Lessons
from bayesnas.compress.pipeline import Compression
from bayesnas.compress.settings import CompressSettings
from bayesnas.engine.hardware import Hardware
from bayesnas.engine.observer import Observer
from bayesnas.models.resnet import BasicBlock
from bayesnas.task import Batch, Task


class Counting(TorchDispatchMode):
    """Views start no kernel, and are left out."""

    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.count += not operator.is_view and operator.namespace == "aten"
        return operator(*args, **kwargs or {})


class Steps(Observer):
    """The operators of each step that does not follow a cycle."""

    def __init__(self, counting):
        self.counting, self.counts, self.fresh = counting, [], True

    def expect(self, stretches):
        self.fresh = True

    def progress(self, step, total):
        if not self.fresh:
            self.counts.append(self.counting.count)
        self.counting.count, self.fresh = 0, False


def narrow_resnet18():
    widths = [8, 8, 8, 16, 16, 40, 40, 72, 72]
    blocks = (BasicBlock(a, b, 1 + (a < b), project=True) for a, b in pairwise(widths))
    stem = nn.Conv2d(3, 8, 3, 1, 1), nn.BatchNorm2d(8), nn.ReLU()
    return nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(72, 10))


def transformer():
    blocks = (nn.TransformerEncoderLayer(40, 4, 80, batch_first=True) for _ in range(4))
    return nn.Sequential(
        nn.Flatten(2), nn.Linear(64, 40), *blocks, nn.Flatten(), nn.Linear(120, 10)
    )


def operators_a_step(model, **changed):
    """The mean over a run, most of which lies between two cycles."""
    inputs = torch.randn(16, 3, 8, 8)
    options = {"cycles": 2, "finetune": 0.2, "curvature_samples": 16, "device": "cpu"}
    settings = CompressSettings(1, budget=Budget(macs=0.9), **options, **changed)
    job = Compression(model, [(inputs, model(inputs).argmax(1))] * 30, settings, Hardware(settings))
    with Counting() as counting:
        job.run(steps := Steps(counting))
    return statistics.mean(steps.counts)


@pytest.mark.parametrize("build", [narrow_resnet18, transformer])
def test_a_step_has_at_most_half_more_operators_than_a_plain_one_with_a_teacher(build, monkeypatch):
    monkeypatch.setattr("bayesnas.compress.pipeline.check_teacher", lambda *_: None)
    monkeypatch.setattr(Compression, "_cut_alone", lambda *_: None)
    model = build().eval()
    plain = operators_a_step(model, whiten=False, safeguards=False, pull=0)
    assert plain < operators_a_step(model) <= 1.5 * plain


class Counted(nn.Linear):
    samples = 0

    def forward(self, x):
        self.samples += len(x)
        return super().forward(x)


def test_a_teacher_is_asked_once_about_each_sample():
    teacher, inputs = Counted(5, 3), torch.randn(24, 5)
    inputs[1] = -inputs[0]
    wanted, lessons = teacher(inputs), Lessons(teacher, Task(), 24)
    for rows in torch.arange(16), torch.arange(8, 24), torch.randperm(24), torch.tensor([3, 3]):
        torch.testing.assert_close(lessons(Batch((inputs[rows],))), wanted[rows])
    assert teacher.samples == 24 + 24 + 2  # for `wanted`, for the lessons, and for a trial


def test_augmented_samples_are_not_hoarded():
    lessons = Lessons(teacher := nn.Linear(5, 3), Task(), 16)
    for inputs in torch.randn(6, 8, 5):
        torch.testing.assert_close(lessons(Batch((inputs,))), teacher(inputs))
    assert len(lessons._known) == 16


class Contrastive(nn.Module):
    def forward(self, x):
        return x @ x.t()


@pytest.mark.parametrize("teacher", [Contrastive(), nn.BatchNorm1d(5, track_running_stats=False)])
def test_outputs_that_depend_on_the_batch_are_computed_each_time(teacher):
    lessons, inputs = Lessons(teacher, Task(), 100), torch.randn(8, 5)
    for rows in slice(0, 6), slice(2, 8), slice(0, 3):
        torch.testing.assert_close(lessons(Batch((inputs[rows],))), teacher(inputs[rows]))


def test_remembered_lessons_give_the_same_network(trained, digits, monkeypatch):
    images, labels = digits[1]
    loader = DataLoader(TensorDataset(images, labels), 64, shuffle=True)
    options = {"budget": 0.2, "epochs": 3, "whiten": False, "device": "cpu"}
    remembering = compress(trained, loader, **options).model
    monkeypatch.setattr(Lessons, "_by_sample", lambda *_: False)
    plain = compress(trained, loader, **options).model
    torch.testing.assert_close(remembering(images), plain(images), rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("share", "epochs", "cycles", "samples"),
    [
        (0.3, 2, 1, 256),
        (0.3, 500, 1, 512),
        (0.1, 2, 2, 256),
        (0.1, 500, 4, 512),
        (0.01, 500, 10, 512),
    ],
)
def test_deeper_cuts_and_longer_runs_measure_more(trained, digits, share, epochs, cycles, samples):
    settings = CompressSettings(epochs, budget=Budget(macs=share), device="cpu")
    chosen = Compression(trained, digits[0], settings, Hardware(settings)).settings
    assert (chosen.cycles, chosen.curvature_samples) == (cycles, samples)


@pytest.mark.parametrize("cycles", [1, 2])
@pytest.mark.parametrize(("lr", "compares"), [(0.02, False), (1e-9, True)])
def test_the_cut_alone_is_made_only_if_training_has_mended_little(
    trained, digits, monkeypatch, cycles, lr, compares
):
    made = []
    monkeypatch.setattr(Compression, "_cut_alone", lambda *_: made.append(True))
    options = {"epochs": 6, "cycles": cycles, "lr": lr, "pull": 0, "device": "cpu"}
    result = compress(trained, digits[0], budget=0.04, validation=[digits[1]], **options)
    assert result.score < result.dense.score - 0.005 and bool(made) == compares
