"""Settings that all pipelines share. This module imports no PyTorch, so that mistakes show fast."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from bayesnas.errors import UserError

MAX_CELLS = 200
MAX_CHANNELS = 1024
MAX_NODES = 12


def setting(
    default: Any,
    help: str,
    *,
    least: float | None = None,
    above: float | None = None,
    most: float | None = None,
    below: float | None = None,
    choices: Collection[str] | None = None,
) -> Any:
    """A field with its line for `--help` and the range that `Checked` enforces."""
    bounds = {"at least": least, "above": above, "at most": most, "below": below}
    bounds = {name: bound for name, bound in bounds.items() if bound is not None}
    metadata = {"help": help, "bounds": bounds, "choices": choices}
    if isinstance(default, list):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


def with_default(owner: type, name: str, default: Any) -> Any:
    """A setting of `owner`, for a subclass that gives it another default."""
    (original,) = (item for item in fields(owner) if item.name == name)
    return field(default=default, metadata=original.metadata)


def config_key(name: str) -> str:
    """`lambda` is a key on the command line and a keyword in Python."""
    return name.removesuffix("_")


@dataclass
class Checked:
    """Refuses values outside the range of their `setting`."""

    PREFIX = ""

    def __post_init__(self) -> None:
        for item in fields(self):
            value, key = getattr(self, item.name), self.PREFIX + config_key(item.name)
            if value is None:
                continue
            if (choices := item.metadata.get("choices")) and value not in choices:
                raise UserError(f"{key}={value} is unknown: use one of {', '.join(choices)}.")
            bounds = item.metadata.get("bounds", {})
            if not all(_holds(value, *bound) for bound in bounds.items()):
                wanted = " and ".join(f"{name} {bound:,}" for name, bound in bounds.items())
                raise UserError(f"{key}={value} is out of range: give a number {wanted}.")

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}


Schema = TypeVar("Schema", bound=Checked)


def from_keywords(
    schema: type[Schema], keywords: Mapping[str, Any], others: Collection[str] = ()
) -> Schema:
    """`others` are the function's further keywords, for the message about an unknown one."""
    known = [item.name for item in fields(schema)]
    for name in keywords.keys() - known:
        close = get_close_matches(name, [*known, *others], n=1)
        raise UserError(f"{name} is not a keyword{f': did you mean {close[0]}?' if close else '.'}")
    return schema(**keywords)


def _holds(value: float, relation: str, bound: float) -> bool:
    tests = {
        "at least": value >= bound,
        "above": value > bound,
        "at most": value <= bound,
        "below": value < bound,
    }
    return math.isfinite(value) and tests[relation]


@dataclass
class Budget(Checked):
    """Up to 1, a fraction of the dense network; above 1, a count, or milliseconds a batch."""

    PREFIX = "budget."

    params: float | None = setting(None, "parameters: a count, or up to 1 a fraction", above=0)
    macs: float | None = setting(None, "multiply-accumulates a sample, likewise", above=0)
    latency: float | None = setting(None, "milliseconds a batch on this device, likewise", above=0)
    drop: float | None = setting(
        None, "to compress as far as the held-out score falls by at most this", least=0
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.drop is not None and (sizes := self.sizes()):
            raise UserError(f"budget.drop and budget.{min(sizes)} both set the size: drop one.")

    def sizes(self) -> dict[str, float]:
        return {name: size for name, size in self.given().items() if name != "drop"}


@dataclass
class Training(Checked):
    """What the training loop needs."""

    epochs: int = setting(10, "passes over the training data", least=1)
    lr: float = setting(0.025, "SGD's peak learning rate; it decays along a cosine", above=0)
    momentum: float = setting(0.9, "SGD's momentum", least=0, below=1)
    weight_decay: float = setting(3e-4, "on weights, never on gates", least=0)
    clip: float = setting(5.0, "the longest that a gradient may be", above=0)
    loss: str = setting("cross_entropy", "the loss; in Python also mse or bce")
    seed: int = setting(0, "the seed of weights, order and augmentation", least=0, below=2**32)
    device: str = setting("auto", "where to run", choices=("auto", "cpu", "cuda"))
    devices: int = setting(1, "processes on each machine, which share every batch", least=1)
    precision: str = setting(
        "auto",
        "auto is bf16-mixed on GPUs that have it, else 32",
        choices=("auto", "32", "bf16-mixed"),
    )


@dataclass
class Pruning(Training):
    """What the Bayesian cycle needs besides."""

    budget: Budget = field(default_factory=Budget)
    lambda_: float | None = setting(None, "a fixed penalty weight, in place of a budget", above=0)
    curvature: str = setting("factored", "the estimator", choices=("diagonal", "factored", "exact"))
    curvature_samples: int = setting(512, "samples for each curvature estimate", least=1)
    cycles: int = setting(10, "rounds of measuring, updating and pruning", least=1, most=10_000)
    warmup: float = setting(0.3, "the share of training before the first cycle", least=0, below=1)
    gate_lr: float = setting(0.1, "the gates' learning rate", least=0)
    latency_batch: int = setting(8, "samples in the batch that is timed", least=1)
    pull: float = setting(0.3, "how far a cycle moves gates to their posterior mean", least=0)
    noise_variance: float = setting(0.01, "with lambda, the curvature is divided by this", above=0)
    safeguards: bool = setting(
        True, "suit steps to each tensor, and let held-out data overrule training"
    )
    keep: list[str] = setting([], "patterns of layer names to leave whole, such as '[stem,*.fc]'")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.keep = [self.keep] if isinstance(self.keep, str) else list(self.keep)
        if isinstance(self.budget, int | float):
            self.budget = Budget(macs=self.budget)
        if not isinstance(self.budget, Budget):
            raise UserError(f"budget must be a Budget, such as Budget(macs=0.5): {self.budget!r}.")
        if self.lambda_ is not None and self.budget.given():
            raise UserError("lambda and a budget both set the size: drop one, or set lambda=null.")

    def keeps(self, name: str) -> bool:
        """A pattern that names a module covers all within it."""
        return any(_covers(pattern, name) for pattern in self.keep)

    def kept_among(self, names: Sequence[str]) -> list[str]:
        for pattern in self.keep:
            if not any(_covers(pattern, name) for name in names):
                close = get_close_matches(pattern, names, n=1) or names[:1]
                example = f", such as {close[0]}" if close else ""
                raise UserError(f"keep has {pattern}, which names none of the layers{example}.")
        return list(filter(self.keeps, names))


def _covers(pattern: str, name: str) -> bool:
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


@dataclass
class Network(Checked):
    """How found cells are stacked."""

    PREFIX = "network."

    cells: int | None = setting(None, "cells in the network to train", least=3, most=MAX_CELLS)
    channels: int | None = setting(None, "its first cell's channels", least=4, most=MAX_CHANNELS)


@dataclass
class Cutout(Checked):
    """For the commands whose network is the one that will be used."""

    cutout: float | None = setting(
        None, "the hole's side over the image's; else 0.5 for photos", least=0, most=1
    )
