"""What the surgery tests share."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn

from bayesnas.curvature.stream import Estimator
from bayesnas.graph import compare
from bayesnas.graph.cost import count_macs, count_params
from bayesnas.modules import copy_model, evaluating
from bayesnas.surgery.prunable import Prunable
from bayesnas.surgery.survey import Surveyor
from bayesnas.task import Batch, Task
from bayesnas.task.batch import tensors_in
from bayesnas.task.likelihoods import Gaussian

# The outputs are the means of Gaussians, which needs no targets.
UNLABELLED = Task(likelihood=Gaussian(), labelled=False)


class Wired(nn.Module):
    """A model from named parts and a function of the model and its input."""

    def __init__(self, wiring: Callable, **parts: nn.Module | Tensor) -> None:
        super().__init__()
        self.wiring = wiring
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        return self.wiring(self, x)


@torch.no_grad()
def enliven(model: nn.Module, inputs: Tensor) -> nn.Module:
    """Make every path matter: zero or tiny initial scales would hide a wrong cut."""
    for parameter in model.parameters():
        if parameter.min() == parameter.max():
            scales = parameter.max() > 0 or parameter.dim() == 1
            parameter.uniform_(*((0.2, 0.8) if scales else (-0.1, 0.1)))
    norms = {m: m.momentum for m in model.modules() if hasattr(m, "momentum")}
    for norm in norms:
        norm.momentum = 1.0
    model.train()(inputs.clone())
    for norm, momentum in norms.items():
        norm.momentum = momentum
        if getattr(norm, "running_var", None) is not None:
            norm.running_var += 0.1
    return model.eval()


@torch.no_grad()
def mismatch(network: nn.Module, reference: nn.Module, inputs: Tensor | Batch) -> float:
    with evaluating(network), evaluating(reference):
        outputs = (tensors_in(Batch.of(inputs).cloned().run(m)) for m in (network, reference))
        return compare.mismatch(*outputs)


def carried(network: Prunable, inputs: Tensor):
    """A repair that keeps only the means."""
    return network.mean_repair([Batch((inputs,))])


def survey(network: Prunable, batches, task=UNLABELLED, method="factored", **options):
    batches = [Batch.of(x) for x in (batches if isinstance(batches, list) else [batches])]
    estimator = Estimator(method, task, None)
    samples = sum(batch.samples for batch in batches)
    return Surveyor(estimator, **options)(network, batches, samples, batches)


def refitted(network: Prunable, batches):
    return survey(network, batches).repair


def random_mask(network: Prunable, share: float = 0.6) -> Tensor:
    scores = torch.rand(len(network.keep))
    return network.legalise(scores < share, scores)


def mask_within(network: Prunable, macs: float) -> Tensor:
    """Random units up to a budget, and all residual branches but one."""
    scores = torch.rand(len(network.keep))
    branches = [group.units for group in network.groups if group.kind == "branch"]
    for position, unit in enumerate(branches):
        scores[unit] = float(position != len(branches) // 2)
    low, high = 0.0, 1.0
    for _ in range(20):
        middle = (low + high) / 2
        fits = network.macs(network.legalise(scores > middle, scores)) <= macs
        low, high = (low, middle) if fits else (middle, high)
    return network.legalise(scores > high, scores)


def masked_original(model: nn.Module, network: Prunable, keep: Tensor) -> nn.Module | None:
    """`model` itself with zeros for what `keep` removes: an oracle in which nothing is cut.

    None if zero weights cannot express the mask.
    """
    if (~keep & ~network.foldable()).any():
        return None
    folded = copy.copy(network)
    folded.model = copy_model(network.model)
    folded.fold(keep.float())
    masked = copy.deepcopy(model)
    masked.load_state_dict(folded.model.state_dict())
    return masked


def assert_costs_are_exact(network: Prunable, inputs: Tensor) -> None:
    assert count_macs(network.model, inputs) == network.macs(network.keep)
    assert count_params(network.model) == network.params(network.keep)


def cut_and_check(model: nn.Module, network: Prunable, keep: Tensor, inputs: Tensor) -> None:
    """The first cut of `network` equals `model` masked, and costs what was predicted."""
    assert count_macs(model, inputs) == network.macs(network.keep)
    reference = masked_original(model, network, keep)
    assert reference is not None
    network.cut(keep)
    assert isinstance(network.model, type(model))
    assert mismatch(network.model, reference, inputs) < 1e-4
    assert mismatch(network.model, model, inputs) > 1e-3, "the cut changed nothing"
    assert_costs_are_exact(network, inputs)
    fresh = network.plan.apply(copy.deepcopy(model))
    fresh.load_state_dict(network.model.state_dict())
    assert mismatch(fresh, network.model, inputs) < 1e-5, "the plan makes another network"
