"""A batch as the arguments of one call, with its targets."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any, Protocol

import torch
from torch import Tensor

from bayesnas.errors import UserError


class Batches(Protocol):
    """Anything that has a length and can be read again, such as a `DataLoader`.

    If it has `starting_at(index)`, resuming uses that to skip batches without loading them.
    """

    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[Any]: ...


def check_batches(batches: Batches, name: str = "training batches") -> None:
    try:
        usable = len(batches) > 0 and not isinstance(batches, Tensor | Mapping)
    except TypeError:
        usable = False
    if not usable or isinstance(batches, torch.utils.data.Dataset):
        raise UserError(f"The {name} must have a length above 0, as a DataLoader has.")


@dataclass(frozen=True)
class Batch:
    """With `listed`, each list holds one item for each sample, as a detector's images do."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    targets: Any = None
    listed: bool = False

    @staticmethod
    def of(inputs: "Tensor | Batch") -> "Batch":
        return inputs if isinstance(inputs, Batch) else Batch((inputs,))

    @property
    def samples(self) -> int:
        if self.listed:
            return len(self.targets)
        return next((len(x) for x in self.inputs() if x.dim()), 0)

    @property
    def attended(self) -> Tensor | None:
        """`[samples, positions]`: False at padding, if the batch says where that is."""
        mask = self.kwargs.get("attention_mask")
        return mask.bool() if isinstance(mask, Tensor) and mask.dim() == 2 else None

    def inputs(self) -> list[Tensor]:
        return tensors_in((self.args, self.kwargs))

    def tensors(self) -> list[Tensor]:
        return tensors_in((self.args, self.kwargs, self.targets))

    def run(self, model: Callable[..., Any]) -> Any:
        return model(*self.args, **self.kwargs)

    def map(self, change: Callable[[Tensor], Any]) -> "Batch":
        args, kwargs, targets = map_tensors(change, (self.args, self.kwargs, self.targets))
        return Batch(args, kwargs, targets, self.listed)

    def cloned(self) -> "Batch":
        """For a model whose first layer works in place."""
        return self.map(lambda tensor: tensor.detach().clone())

    def take(self, rows: Sequence[int]) -> "Batch":
        samples, index = self.samples, torch.tensor(rows, dtype=torch.long)

        def pick(value: Any) -> Any:
            if isinstance(value, Tensor):
                return value[index] if value.shape[:1] == (samples,) else value
            is_list = isinstance(value, list | tuple) and len(value) == samples
            if is_list and (self.listed or not tensors_in(value)):
                return [value[row] for row in rows]
            return _rebuilt(pick, value)

        args, kwargs = _rebuilt(pick, self.args), _rebuilt(pick, self.kwargs)
        return replace(self, args=args, kwargs=kwargs, targets=pick(self.targets))

    def outline(self, first_axis: int = 0) -> str:
        """All but the values of its tensors."""
        return repr(self.map(lambda x: (x.dtype, x.dim(), x.shape[first_axis:])))

    def joins(self, other: "Batch") -> bool:
        by_row = all(tensor.shape[:1] == (self.samples,) for tensor in self.tensors())
        return by_row and not self.listed and self.outline(1) == other.outline(1)

    @staticmethod
    def joined(parts: Sequence["Batch"]) -> "Batch":
        """One batch, of several that `joins` allows."""
        columns = zip(*(part.tensors() for part in parts), strict=True)
        return parts[0].map(lambda _: torch.cat(next(columns))) if len(parts) > 1 else parts[0]

    def repeated(self, samples: int) -> "Batch":
        """The first so many samples; they repeat if there are too few."""
        return self.take([row % self.samples for row in range(samples)])


def tensors_in(value: Any) -> list[Tensor]:
    """A decoder's cache is left out: it is read only by the layers that wrote it."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, Mapping):
        value = [item for key, item in value.items() if key != "past_key_values"]
    elif is_dataclass(value):
        value = [getattr(value, item.name) for item in fields(value)]
    if not isinstance(value, list | tuple):
        return []
    return [tensor for item in value for tensor in tensors_in(item)]


def map_tensors(change: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, Tensor):
        return change(value)
    return _rebuilt(lambda item: map_tensors(change, item), value)


def _rebuilt(change: Callable[[Any], Any], value: Any) -> Any:
    """A container with each of its items changed; anything else as it is."""
    if isinstance(value, Mapping):
        return {key: change(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))([change(item) for item in value])
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **{f.name: change(getattr(value, f.name)) for f in fields(value)})
    return value


def describe(value: Any) -> str:
    """The shapes in a part of a batch, for messages."""
    shapes = [str(list(tensor.shape)) for tensor in tensors_in(value)]
    return ", ".join(shapes[:4] + ["..."] * (len(shapes) > 4)) or "none"
