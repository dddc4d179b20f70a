"""The training loop.

Every step seeds the random numbers afresh from its own number, so a resumed run repeats an
unbroken one with no generator state to store.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import torch
from numpy.random import SeedSequence
from torch import Tensor, nn
from torch.optim.swa_utils import update_bn

from bayesnas.curvature import Gate
from bayesnas.engine.hardware import Hardware
from bayesnas.engine.losses import accuracy_of, loss_of
from bayesnas.engine.memory import reusing_memory
from bayesnas.engine.observer import Observer, State
from bayesnas.engine.replay import Replay
from bayesnas.errors import Stopped, UserError
from bayesnas.graph.capture import evaluating
from bayesnas.kernels.long_conv import long_convolutions
from bayesnas.settings import Training

LOG_EVERY = 10  # steps; reading a value back makes a GPU wait


class Batches(Protocol):
    """`(inputs, targets)` pairs that can be gone through again, such as a `DataLoader`.

    If it has `starting_at(index)`, resuming uses that to skip batches without loading them.
    """

    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[Sequence[Tensor]]: ...


class Trainer:
    """SGD along a cosine. Subclasses change the `objective`."""

    def __init__(
        self,
        model: nn.Module,
        batches: Batches,
        settings: Training,
        hardware: Hardware,
        *,
        gate_lr: float = 0.0,
        replays: bool = False,
    ) -> None:
        """With `replays`, a GPU runs each step's passes as a `Replay`."""
        check_batches(batches)
        self.model, self.batches, self.settings = model, batches, settings
        self.hardware, self.gate_lr, self.observer = hardware, gate_lr, Observer()
        self.step, self.total = 0, settings.epochs * len(batches)
        self.gates_from = 0.0  # the step before which gates stay as they are
        self.saved = nn.ModuleDict({"model": model})  # what checkpoints hold, with the momenta
        self._stream: Iterator[Sequence[Tensor]] | None = None
        self._recent: list[Tensor] = []
        self._replays = replays and hardware.device.type == "cuda"
        self._replay: Replay | None = None
        hardware.place(model)
        self.bind({})

    @property
    def decay(self) -> float:
        """The learning rate as a share of its peak."""
        return cosine(self.step, self.total)

    def objective(self, inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return the loss and the outputs."""
        outputs = self.model(inputs)
        return loss_of(self.settings.loss, outputs, targets), outputs

    def descend(self) -> None:
        """Move the parameters, whose gradients and learning rates are set."""
        self.optimizer.step()

    def momenta(self) -> State:
        named = self.model.named_parameters()
        states = {name: self.optimizer.state.get(p, {}).get("momentum_buffer") for name, p in named}
        return {name: momentum for name, momentum in states.items() if momentum is not None}

    def bind(self, momenta: State) -> None:
        """Optimise the parameters that the model has now, carrying over the momenta by name."""
        named = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
        gates = {module.weight for module in self.model.modules() if isinstance(module, Gate)}
        self.parameters = list(named.values())
        self._shortcuts = long_convolutions(self.parameters)
        weights = [p for p in self.parameters if p not in gates]
        groups: list[dict[str, Any]] = [
            {"params": weights, "weight_decay": self.settings.weight_decay},
            {"params": [p for p in self.parameters if p in gates]},
        ]
        self.optimizer = torch.optim.SGD(groups, momentum=self.settings.momentum, fused=True)
        for name, parameter in named.items():
            momentum = torch.zeros_like(parameter).copy_(momenta.get(name, torch.tensor(0)))
            self.optimizer.state[parameter]["momentum_buffer"] = momentum
        if self._replays:
            self._replay = Replay(self._passes, self.parameters)

    @reusing_memory()
    def train(self, until: int | None = None, after_step: Callable[[], None] | None = None) -> None:
        """Go on to step `until`, or to the end."""
        until = self.total if until is None else until
        self.model.train()
        while self.step < until:
            stop = self._update(*self._next_batch())
            if after_step is not None:
                after_step()
            self.step += 1
            self.observer.progress(self.step, self.total)
            if self.step % LOG_EVERY == 0 or self.step == until:
                self._log()
            if stop or self.observer.checkpoint_due():
                self.save()
            if stop:
                self.hardware.wait()  # or a launcher may end the rank that is still saving
                raise Stopped

    @torch.no_grad()
    def evaluate(self, batches: Batches) -> dict[str, float]:
        """The mean loss, and the accuracy if there are labels."""
        self.hardware.share(self.model.buffers())
        sums, samples = torch.zeros(2, dtype=torch.float64, device=self.hardware.device), 0
        with evaluating(self.model), self.hardware.autocast():
            for inputs, targets in map(self.hardware.load, batches):
                outputs = self.model(inputs)
                loss = loss_of(self.settings.loss, outputs, targets)
                sums += self._figures(loss, outputs, targets).double() * len(inputs)
                samples += len(inputs)
        return self._named((sums / samples).tolist())

    def validate(self, batches: Batches | None) -> str:
        """Report the scores on held-out batches, and return them as the end of a log line."""
        scores = self.evaluate(batches) if batches else {}
        self.observer.scalars(self.step, {f"validation/{k}": score for k, score in scores.items()})
        return "".join(f", validation {name} {score:.4f}" for name, score in scores.items())

    def refresh_norms(self, batches: Sequence[Sequence[Tensor]]) -> None:
        """Set the norms' statistics from the first half of `batches`."""
        with self.hardware.autocast():
            update_bn(batches[: (len(batches) + 1) // 2], self.model)
        self.hardware.share(self.model.buffers())

    def another_pass(self) -> Iterator[Sequence[Tensor]]:
        """The batches from their start. Training then goes on where it was."""
        stream = iter(self.batches)
        if stream is self._stream:  # a loader with persistent workers has only one iterator
            self._stream = None
        return stream

    def seed(self, *key: int) -> None:
        """Seed PyTorch from the run's seed and `key`."""
        self.hardware.seed(int(SeedSequence([self.settings.seed, *key]).generate_state(1)[0]))

    def save(self) -> None:
        self._check_finite()
        self.observer.save(self.state)

    def state(self) -> State:
        momenta = {f"momentum.{name}": value for name, value in self.momenta().items()}
        return {**self.saved.state_dict(), **momenta, "step": torch.tensor(self.step)}

    def load(self, state: State) -> None:
        self.saved.load_state_dict({key: state[key] for key in self.saved.state_dict()})
        self.bind(within(state, "momentum"))
        self.step, self._stream = int(state["step"]), None

    def _next_batch(self) -> tuple[Tensor, Tensor]:
        epoch, index = divmod(self.step, len(self.batches))
        if index == 0 or self._stream is None:
            self.seed(0, epoch)
            self._stream = _starting_at(self.batches, index)
        # A DataLoader shuffles only when its first batch is drawn, still under the epoch's seed.
        if index or hasattr(self.batches, "starting_at"):
            self.seed(1, self.step, self.hardware.rank)
        return self.hardware.load(next(self._stream))

    def _passes(self, inputs: Tensor, targets: Tensor) -> Tensor:
        with self.hardware.autocast(), self._shortcuts:
            loss, outputs = self.objective(inputs, targets)
        self.optimizer.zero_grad()
        loss.backward()
        return self._figures(loss.detach(), outputs.detach(), targets)

    def _update(self, inputs: Tensor, targets: Tensor) -> bool:
        """Take one step, and say whether any rank was asked to stop."""
        figures = (self._replay or self._passes)(inputs, targets)
        stop = self.observer.stop_requested
        if self.hardware.ranks > 1:
            votes = figures.new_full([1], stop)
            grads = [p.grad for p in self.parameters if p.grad is not None]
            self.hardware.average([*grads, figures, votes])
            stop = bool(votes)
        norm = nn.utils.clip_grad_norm_(self.parameters, self.settings.clip, foreach=True)
        weights, gates = self.optimizer.param_groups
        weights["lr"] = self.settings.lr * self.decay
        gates["lr"] = self.gate_lr * self.decay * (self.step >= self.gates_from)
        self.descend()
        self._recent.append(torch.cat([figures, norm[None]]))
        return stop

    def _figures(self, loss: Tensor, outputs: Tensor, targets: Tensor) -> Tensor:
        accuracy = accuracy_of(self.settings.loss, outputs, targets)
        return torch.stack([loss, torch.zeros_like(loss) if accuracy is None else accuracy])

    def _named(self, figures: Sequence[float]) -> dict[str, float]:
        names = ["loss"] if self.settings.loss == "mse" else ["loss", "accuracy"]
        return dict(zip(names, figures, strict=False))

    def _check_finite(self) -> None:
        if self._recent and not torch.stack(self._recent).isfinite().all():
            raise UserError(
                f"The loss or its gradient is not finite at or just before step {self.step}: "
                "check the data for NaNs, or lower lr."
            )

    def _log(self) -> None:
        self._check_finite()
        means = self._named(torch.stack(self._recent).mean(0).tolist())
        self._recent.clear()
        means["lr"] = self.settings.lr * self.decay
        self.observer.scalars(self.step, {f"train/{name}": mean for name, mean in means.items()})


def check_batches(batches: Batches) -> None:
    if not hasattr(batches, "__len__") or not len(batches):
        raise UserError("The training batches must have a length above 0, as a DataLoader has.")


def cosine(step: int, total: int) -> float:
    return (1 + math.cos(math.pi * step / total)) / 2


def within(state: State, prefix: str) -> State:
    """The part of `state` under `prefix`."""
    start = prefix + "."
    return {key.removeprefix(start): value for key, value in state.items() if key.startswith(start)}


def _starting_at(batches: Batches, index: int) -> Iterator[Sequence[Tensor]]:
    if hasattr(batches, "starting_at"):
        return batches.starting_at(index)
    stream = iter(batches)
    for _ in range(index):
        next(stream)
    return stream
