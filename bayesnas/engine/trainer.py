"""The training loop.

Every step seeds the random numbers afresh from its own number, so a resumed run repeats an
unbroken one with no generator state to store.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from bayesnas.engine.descent import Descent, cosine, sgd, trainable
from bayesnas.engine.hardware import Hardware
from bayesnas.engine.observer import Observer, State, within
from bayesnas.engine.replay import Replay
from bayesnas.engine.scoring import Scores, evaluate
from bayesnas.engine.step_guard import StepGuard
from bayesnas.errors import Stopped, UserError
from bayesnas.kernels.cpu_products import fast_products, has_large_matrix
from bayesnas.kernels.substitutes import Substituting
from bayesnas.modules import start_training
from bayesnas.settings import Training
from bayesnas.task import Batch, Batches, Figures, Task
from bayesnas.task.batch import check_batches

LOG_EVERY = 10  # steps; reading a value back makes a GPU wait


def _lone_norm(norm: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """With one value for each channel a batch has no statistics, so the stored ones serve."""
    return norm(x, *args, **kwargs | {"training": False} if x.numel() == x.shape[1] else kwargs)


LONE_NORMS = {"batch_norm": _lone_norm}


class Stored(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: State, /) -> Any: ...


@dataclass
class Stage:
    """What a stretch of training minimises, on what, and how. The first descent is the weights'."""

    batches: Batches
    objective: Callable[[Batch], Figures]
    descents: Sequence[Descent]
    context: AbstractContextManager[Any] = field(default_factory=nullcontext)
    guard: StepGuard | None = None
    holds_norms: bool = False  # whether they keep their stored statistics


class Trainer:
    """Until `begin` says otherwise: the task's loss, by SGD along a cosine, over all the epochs.

    `saved` has what checkpoints hold beside the step and the momenta, by its stored name.
    """

    def __init__(
        self,
        model: nn.Module,
        batches: Batches,
        settings: Training,
        hardware: Hardware,
        task: Task | None = None,
        *,
        replays: bool = False,
    ) -> None:
        """With `replays`, a GPU runs each step's passes as a `Replay`."""
        check_batches(batches)
        self.model, self.batches, self.settings = model, batches, settings
        self.hardware, self.task, self.observer = hardware, task or Task(), Observer()
        self.step, self.total = 0, settings.epochs * len(batches)
        self.saved: dict[str, Stored] = {"model": model}
        self._stream: Iterator[Any] | None = None
        self._recent: list[Tensor] = []
        self._replays = replays and hardware.device.type == "cuda"
        self._replay: Replay | None = None
        self._stage: Stage | None = None

    @property
    def stage(self) -> Stage:
        if self._stage is None:
            self.hardware.place(self.model)
            descent = Descent(trainable(self.model), sgd(self.settings), cosine(0, self.total))
            self._stage = Stage(self.batches, self.figures, [descent])
        return self._stage

    @property
    def parameters(self) -> list[nn.Parameter]:
        return [
            parameter for descent in self.stage.descents for parameter in descent.named.values()
        ]

    def begin(self, stage: Stage) -> None:
        self._stage, self._stream, self._replay = stage, None, None

    def figures(self, batch: Batch) -> Figures:
        return self.task.figures(self.task.run(self.model, batch), batch)

    def follow(self, part: Callable[[str, Tensor], Tensor] = lambda name, state: state) -> None:
        """Go on with the parameters that the model has after a cut. `part` cuts their state."""
        named, self._replay = dict(self.model.named_parameters()), None
        for descent in self.stage.descents:
            descent.follow(named, part)

    def train(self, until: int | None = None, after_step: Callable[[], None] | None = None) -> None:
        """Go on to step `until`, or to the end."""
        until, parameters = self.total if until is None else until, self.parameters
        start_training(self.model, self.stage.holds_norms)
        large = has_large_matrix(self.model)
        steps_without_a_cut = (until if after_step else self.total) - self.step
        while self.step < until:
            batch = self._next_batch()
            with fast_products(large), self.hardware.tuned_for(batch.inputs(), steps_without_a_cut):
                stop = self._update(batch, parameters)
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

    def evaluate(self, batches: Batches) -> Scores:
        return evaluate(self.model, batches, self.task, self.hardware)

    def another_pass(self) -> Iterator[Batch]:
        """The batches from their start. Training then goes on where it was."""
        stream = iter(self.batches)
        if stream is self._stream:  # a loader with persistent workers has only one iterator
            self._stream = None
        return (self.task.load(raw, self.hardware.device) for raw in stream)

    def seed(self, *key: int) -> None:
        self.hardware.seed(self.settings.seed, *key)

    def save(self) -> None:
        self._check_finite()
        self.observer.save(self.state)

    def state(self) -> State:
        parts = {name: part.state_dict() for name, part in self.saved.items()}
        parts["momentum"] = {k: v for d in self.stage.descents for k, v in d.momenta().items()}
        parts["guard"] = self.stage.guard.state_dict() if self.stage.guard else {}
        state = {f"{name}.{key}": x for name, part in parts.items() for key, x in part.items()}
        return state | {"step": torch.tensor(self.step)}

    def load(self, state: State) -> None:
        """The parts must already have the checkpoint's shapes, unless they take them on loading."""
        for name, part in self.saved.items():
            part.load_state_dict(within(state, name))
        self.step, self._stream = int(state["step"]), None

    def load_stage(self, state: State) -> None:
        if self.stage.guard is not None:
            self.stage.guard.load_state_dict(within(state, "guard"))
        for descent in self.stage.descents:
            descent.load_momenta(within(state, "momentum"))

    def _next_batch(self) -> Batch:
        batches = self.stage.batches
        epoch, index = divmod(self.step, len(batches))
        if index == 0 or self._stream is None:
            self.seed(0, epoch)
            self._stream = _starting_at(batches, index)
        # A DataLoader shuffles only when its first batch is drawn, still under the epoch's seed.
        if index or hasattr(batches, "starting_at"):
            self.seed(1, self.step, self.hardware.rank)
        if (raw := next(self._stream, None)) is None:  # a sampler's length may be an estimate
            self._stream = iter(batches)
            if (raw := next(self._stream, None)) is None:
                raise UserError(
                    "The training batches ran out: give a DataLoader, not its iterator."
                )
        return self.task.load(raw, self.hardware.device)

    def _passes(self, batch: Batch, parameters: Sequence[Tensor]) -> Tensor:
        norms = Substituting(LONE_NORMS) if batch.samples == 1 else nullcontext()
        with self.hardware.autocast(), self.stage.context, norms:
            loss, accuracy, _ = self.stage.objective(batch)
        for parameter in parameters:
            parameter.grad = None
        loss.backward()
        return torch.stack([loss.detach(), *([] if accuracy is None else [accuracy])])

    def _replayed(self, batch: Batch, parameters: Sequence[Tensor]) -> Tensor:
        def passes(*tensors: Tensor) -> Tensor:
            given = iter(tensors)
            return self._passes(batch.map(lambda _: next(given)), parameters)

        self._replay = self._replay or Replay(passes, parameters)
        return self._replay(*batch.tensors())

    def _update(self, batch: Batch, parameters: list[nn.Parameter]) -> bool:
        """Take one step, and say whether any rank was asked to stop."""
        figures = (self._replayed if self._replays else self._passes)(batch, parameters)
        stop = self.observer.stop_requested
        if self.hardware.ranks > 1:
            votes = figures.new_full([1], stop)
            grads = [p.grad for p in parameters if p.grad is not None]
            self.hardware.average([*grads, figures, votes])
            stop = bool(votes)
        if self.stage.guard is None:
            norm = nn.utils.clip_grad_norm_(parameters, self.settings.clip, foreach=True)
        else:
            norm = self.stage.guard.apply(figures[0], self.settings.clip, self.step)
        for descent in self.stage.descents:
            descent.step(self.step)
        self._recent.append(torch.cat([figures, norm[None].to(figures)]))
        return stop

    def _check_finite(self) -> None:
        if self._recent and not torch.stack(self._recent).isfinite().all():
            raise UserError(
                f"The loss or its gradient is not finite at or just before step {self.step}: "
                "check the data for NaNs, or lower lr."
            )

    def _log(self) -> None:
        self._check_finite()
        *figures, _ = torch.stack(self._recent).mean(0).tolist()
        self._recent.clear()
        means = dict(zip(("loss", "accuracy"), figures, strict=False))
        means["lr"] = self.stage.descents[0].lr(self.step)
        self.observer.scalars(self.step, {f"train/{name}": mean for name, mean in means.items()})


def _starting_at(batches: Batches, index: int) -> Iterator[Any]:
    if hasattr(batches, "starting_at"):
        return batches.starting_at(index)
    stream = iter(batches)
    for _ in range(index):
        next(stream, None)
    return stream
