"""From a loader's batch to a call, a loss and a likelihood."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from bayesnas.errors import UserError
from bayesnas.task import task_for
from bayesnas.task.likelihoods import Bernoulli, Categorical, Gaussian

torch.manual_seed(0)
A, B, LABELS = torch.randn(6, 4), torch.randn(6, 4), torch.tensor([0, 1, 2, 3, 0, 1])


class One(nn.Module):
    def forward(self, x):
        return x


class Two(nn.Module):
    def forward(self, a, b):
        return a - b


class Optional(nn.Module):
    def forward(self, a, b=0):
        return a - b


class Packed(nn.Module):
    def forward(self, parts):
        a, b = parts.values() if isinstance(parts, dict) else parts
        return a - b


class Anything(Two):
    def forward(self, *args, **kwargs):
        return super().forward(*args, **kwargs)


class OwnLoss(nn.Module):
    def forward(self, x, targets=None):
        return x, None if targets is None else F.cross_entropy(x, targets)


class Conditional(nn.Module):
    def forward(self, x, labels):
        return x - labels


FORMS = {
    "an input that is called labels": (Conditional(), ((A, B), LABELS)),
    "a pair": (One(), (A - B, LABELS)),
    "an index after the pair": (One(), (A - B, LABELS, torch.arange(6) + 100)),
    "file names after the pair": (One(), [A - B, LABELS, list("abcdef")]),
    "a tuple of arguments": (Two(), ((A, B), LABELS)),
    "three items": (Two(), (A, B, LABELS)),
    "an optional argument": (Optional(), ([A, B], LABELS)),
    "a list as one argument": (Packed(), ([A, B], LABELS)),
    "a dict as one argument": (Packed(), ({"a": A, "b": B}, LABELS)),
    "a dict of keywords": (Two(), ({"b": B, "a": A}, LABELS)),
    "any arguments": (Anything(), ((A, B), LABELS)),
    "any keywords": (Anything(), {"b": B, "a": A, "labels": LABELS}),
    "a dict with more than it needs": (Two(), {"a": A, "b": B, "label": LABELS, "id": LABELS}),
    "a dict of other names": (One(), {"image": A - B, "target": LABELS}),
    "labels of 32 bits": (One(), (A - B, LABELS.int())),
    "probabilities": (One(), (A - B, F.one_hot(LABELS).float())),
    "its own loss": (OwnLoss(), (A - B, LABELS)),
}


def loss_of(model, raw, loss=None):
    task = task_for(model, raw, loss)
    return task.figures(task.run(model, batch := task.load(raw)), batch)


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_loss_and_accuracy(form):
    figures = loss_of(*FORMS[form])
    torch.testing.assert_close(figures.loss, F.cross_entropy(A - B, LABELS))
    assert figures.accuracy == ((A - B).argmax(1) == LABELS).float().mean()


@pytest.mark.parametrize("raw", [A, (A,), [A, None], {"x": A}])
def test_a_batch_without_labels_is_imitated(raw):
    task = task_for(One(), raw, None)
    assert not task.labelled and task.likelihood == Gaussian()
    figures = task.imitating(lambda x: x + 2, One(), task.load(raw))
    assert figures.loss == pytest.approx(2)


@pytest.mark.parametrize("void", [-100, 255])
@pytest.mark.parametrize("axis", [1, -1])
def test_ignored_labels_count_nowhere_and_the_classes_may_be_last(axis, void):
    logits, labels = torch.randn(3, 5, 7), torch.randint(5, (3, 7))
    labels[:, 4:] = labels[1] = void
    figures = loss_of(One(), (logits.movedim(1, axis), labels))
    torch.testing.assert_close(figures.loss, F.cross_entropy(logits, labels, ignore_index=void))
    assert figures.support == 8
    assert figures.accuracy == (logits.argmax(1) == labels).sum() / 8
    assert loss_of(One(), (logits, torch.full_like(labels, void))).loss == 0


@pytest.mark.parametrize(
    ("loss", "targets", "likelihood"),
    [
        (nn.CrossEntropyLoss(), LABELS, Categorical()),
        (F.mse_loss, B, Gaussian(0.5**0.5)),
        (nn.BCEWithLogitsLoss(), (B > 0).float(), Bernoulli()),
        (F.l1_loss, B, None),
        (nn.CrossEntropyLoss(ignore_index=0), LABELS.clamp(min=1), None),
        (nn.CrossEntropyLoss(torch.arange(1.0, 5)), LABELS, None),
    ],
)
def test_a_function_has_the_likelihood_whose_loss_it_equals(loss, targets, likelihood):
    assert task_for(One(), (A, targets), loss).likelihood == likelihood
    assert loss_of(One(), (A, targets), loss).loss == loss(A, targets)


@pytest.mark.parametrize(
    ("raw", "loss", "message"),
    [
        ("text", None, "not a str"),
        ((A, LABELS), "hinge", "Unknown loss 'hinge'"),
        ((A, B), None, r"cannot compare outputs of shape \[6, 4\] with these targets"),
        ((A, LABELS), "mse", "mse cannot compare"),
        ((A[:, :1], LABELS), None, "two or more classes"),
        ((A, LABELS + 1), None, "A label is 4, but the model has classes 0 to 3"),
        ((A, B), lambda outputs, targets: outputs - targets, "must be a scalar"),
        ((A, B), lambda outputs: outputs, "takes 1 positional argument"),
        (A, F.l1_loss, "needs targets"),
        ((A * torch.nan, LABELS), None, "not finite"),
        ((["a", "b"], LABELS), None, "no tensor"),
    ],
)
def test_what_cannot_be_used_is_named(raw, loss, message):
    with pytest.raises(UserError, match=message):
        task_for(One(), raw, loss)
