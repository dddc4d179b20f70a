"""What a compression gives back."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from bayesnas.engine.verdict import Verdict
from bayesnas.engine.workload import Judged, Workload
from bayesnas.modules import copy_model
from bayesnas.surgery.plan import Plan
from bayesnas.surgery.prunable import Prunable


@dataclass
class Sized:
    """A trainable model, in eval mode. `widths` has each layer's outputs; 0 once it is gone."""

    model: nn.Module
    params: int
    macs: int
    widths: dict[str, int]
    score: float | None  # higher is better; None in a command that has no validation data


@dataclass
class CompressResult(Sized):
    dense: Sized
    verdict: Verdict | None  # both scores, with their samples and chance level
    plan: Plan  # from a dense instance of the class to `model`, over all compressions of it
    zeros: int  # weights that are zero but could not be cut out; `params` counts them
    left_whole: dict[str, str]  # the layers that keep all their outputs, and why
    sizes: dict[float, nn.Module]  # cut and repaired at each fraction, without fine-tuning


def handed_back(work: Workload, network: Prunable) -> nn.Module:
    """A new copy of the user's model, cut by the network's plan, with its values."""
    model = network.plan.apply(copy_model(work.given))
    model.load_state_dict(network.model.state_dict())
    if network.plan != Plan():
        Plan.of(work.given).then(network.plan).mark(model)
    return work.placed_as_given(model)


def judged(work: Workload, network: Prunable, teacher: nn.Module) -> Judged | None:
    return work.judge(network.model, lambda: handed_back(work, network), teacher)


def sizes_of(network: Prunable) -> dict[str, Any]:
    params, macs = (int(cost(network.keep)) for cost in (network.params, network.macs))
    return {"params": params, "macs": macs, "widths": network.widths()}


def zeros_of(network: Prunable) -> int:
    return sum(int((weight == 0).sum()) for weight in network.layer_weights().values())
