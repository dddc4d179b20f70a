"""Every form of batch and of loss, against the dense Gauss-Newton matrix."""

import pytest
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from bayesnas.curvature import METHODS, Gate, gate_curvature, hessian_diagonal
from tests.curvature.networks import Net, randomised
from tests.curvature.test_estimators import assert_same, gauss_newton
from tests.curvature.text_models import TEXTS, padded, text_model

LABELS = torch.tensor([0, 1, 2, 1, 0])


class TwoInputs(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.second, self.gate = nn.Linear(2, 3), nn.Linear(2, 3), Gate(3)

    def forward(self, left: Tensor, right: Tensor) -> dict[str, Tensor]:
        hidden = self.first(left).tanh() * self.gate()
        return {"hidden": hidden, "logits": hidden * self.second(right)}


def reference(model: nn.Module, call, inputs: Tensor) -> dict[str, Tensor]:
    found = gauss_newton(Net(lambda m, x: call(m.inner, x), inner=model), inputs, "cross_entropy")
    return {name.removeprefix("inner."): value for name, value in found.items()}


def check(model: nn.Module, batches, expected, loss=None, tolerance: float = 1e-8) -> None:
    for measure in hessian_diagonal, gate_curvature:
        found = measure(model, batches, loss, "exact")
        wanted = expected if measure is hessian_diagonal else {n: expected[n] for n in found}
        torch.testing.assert_close(found, wanted, rtol=tolerance, atol=tolerance * 1e-3)


FORMS = {
    "tuple": lambda a, b, y: ((a, b), y),
    "three items": lambda a, b, y: (a, b, y),
    "dict of inputs": lambda a, b, y: ({"right": b, "left": a}, y),
    "dict": lambda a, b, y: {"left": a, "right": b, "labels": y, "name": ["x"] * len(y)},
    "dict without labels": lambda a, b, y: {"left": a, "right": b},
    "tuple without labels": lambda a, b, y: (a, b),
}


@pytest.mark.parametrize("form", FORMS)
def test_several_inputs(form):
    model, x = randomised(TwoInputs(), 2, 2)
    batches = [FORMS[form](x[rows, 0], x[rows, 1], LABELS[rows]) for rows in ([0, 1, 2], [3, 4])]
    check(model, batches, reference(model, lambda m, x: m(*x.unbind(1))["logits"], x))


def gated(*shape: int) -> tuple[nn.Module, Tensor]:
    parts = {"fc": nn.Linear(2, 3), "gate": Gate(3, *[1] * len(shape))}
    return randomised(
        Net(lambda m, x: m.fc(x).tanh().movedim(-1, 1) * m.gate(), **parts), *shape, 2
    )


@pytest.mark.parametrize("loss", [None, nn.CrossEntropyLoss()])
def test_ignored_samples_count_nowhere(loss):
    model, x = gated()
    labels = torch.tensor([-100, -100, 2, -100, 0])
    batches = list(zip(x.split(2), labels.split(2), strict=True))
    check(model, batches, gauss_newton(model, x[[2, 4]], "cross_entropy"), loss)


@pytest.mark.parametrize("ignored", [-100, 255])
def test_ignored_pixels_count_nowhere(ignored):
    model, x = gated(3)
    labels = LABELS[:, None].repeat(1, 3)
    labels[:, 1] = ignored
    check(model, [(x, labels)], gauss_newton(model, x[:, ::2], "cross_entropy"))


@pytest.mark.parametrize("ignored", [0, 2])
def test_another_loss_gets_the_mean_squared_gradient_of_a_sample(ignored):
    def focal(logits: Tensor, labels: Tensor) -> Tensor:
        losses = F.cross_entropy(logits, labels, reduction="none")
        return ((1 - (-losses).exp()).square() * losses).mean()

    (model, x), labels = gated(), LABELS.clone()
    labels[:ignored] = -100
    names, weights = zip(*model.named_parameters(), strict=True)
    each = [torch.autograd.grad(focal(model(x[[i]]), labels[[i]]), weights) for i in range(5)]
    means = [torch.stack(parts).square().mean(0) for parts in zip(*each, strict=True)]
    batches = list(zip(x.split(3), labels.split(3), strict=True))
    check(model, batches, dict(zip(names, means, strict=True)), focal)


def each_text_alone(model: nn.Module, kind: str, labelled: bool) -> dict[str, Tensor]:
    def logits(model: nn.Module, words: Tensor) -> Tensor:
        found = model(input_ids=words).logits
        predicts_the_next = labelled and kind in ("gpt2", "llama")
        return (found[:, :-1] if predicts_the_next else found).movedim(-1, 1).contiguous()

    parts = [reference(model, logits, torch.tensor([text])) for text in TEXTS]
    return {name: sum(part[name] for part in parts) / len(parts) for name in parts[0]}


@pytest.mark.parametrize(
    ("kind", "labelled", "left"),
    [
        ("classifier", True, False),
        ("classifier", False, False),
        ("tagger", True, False),
        ("gpt2", True, False),
        ("gpt2", False, False),
        ("llama", True, True),
    ],
)
def test_a_padded_batch_is_its_texts_alone(kind, labelled, left):
    model, batch = text_model(kind), padded(kind, 5, filler=3, left=left)
    if not labelled:
        del batch["labels"]
    # Llama's norms and rotations are computed in float32.
    tolerance = 1e-3 if kind == "llama" else 1e-8
    check(model, [batch], each_text_alone(model, kind, labelled), tolerance=tolerance)


@pytest.mark.parametrize("method", METHODS[:2])
@pytest.mark.parametrize("kind", ["classifier", "gpt2"])
def test_padding_changes_no_estimate(kind, method):
    model = text_model(kind)

    def measured(length: int, filler: int) -> dict[str, Tensor]:
        signs = torch.Generator().manual_seed(0)
        return hessian_diagonal(
            model, [padded(kind, length, filler)], None, method, generator=signs
        )

    found = measured(4, 0)
    assert all(value.any() for name, value in found.items() if "gate" in name)
    # A longer batch of tokens would draw other random signs.
    assert_same(measured(4 if (kind, method) == ("gpt2", "factored") else 6, 2), found)
