"""Kronecker factors of the Gauss-Newton matrix, from one forward and one backward pass a batch.

For a layer `y = W x`, the curvature of a sample's loss in `W` is taken to be `A (x) G`. `A` is the
second moment of `x`, or of its patches, over the positions. `G` is that of the estimator's vector
at `y`, summed over the positions. A change `D` of the weight then adds `tr(G D A D^T) / 2`.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from bayesnas.curvature.gram import Gram
from bayesnas.curvature.stream import Estimator, differentiating
from bayesnas.graph.recurrent_steps import recur
from bayesnas.modules import named_tensors
from bayesnas.operators.channels.flow import Layer
from bayesnas.operators.intercept import Intercepting, LayerCall
from bayesnas.operators.products import Product, Spacing
from bayesnas.task import Batch

MOST_ENTRIES = 2**28  # of one factor: up to 16,384 inputs are related to each other
# Positions are sampled, down to so many rows in all and so many for each column of a factor.
ENOUGH_ROWS, ROWS_A_COLUMN = 8192, 12

Reading = Callable[[str, "Factors", Tensor, Tensor, int], None]
"""Gets a weight's name and factors, its input, the vector there, and the batch's samples."""


class Factors:
    """Of one weight. Positions that have no effect on the loss, such as padding, do not count.

    A convolution's positions count by the size of their effect, so that an image's background
    does not crowd out its subject. For tokens, that would only add noise.
    """

    def __init__(self, layer: Layer, weight: Tensor, most_entries: int) -> None:
        self.product = product = Product(layer, weight)
        groups, outputs, inputs = product.matrix(weight).shape
        self.inputs = Gram(weight, groups, inputs, most_entries, product.taps)
        self._outputs = Gram(weight, groups, outputs, most_entries)
        self.convolves, self.samples = weight.dim() > 2, 0

    def outputs(self) -> Iterator[tuple[slice, Tensor]]:
        """The blocks of `G`, each with its rows of the weight."""
        positions = self._outputs.total / max(self.samples, 1)
        for span, block in zip(
            self._outputs.spans, self._outputs.blocks(centred=False), strict=True
        ):
            yield span, block.mul_(positions)

    def average(self, over_ranks: Callable[[Sequence[Tensor]], None], ranks: int) -> None:
        """Pool the samples of all ranks. `over_ranks` replaces tensors by their means."""
        self.inputs.average(over_ranks, ranks)
        self._outputs.average(over_ranks, ranks)
        over_ranks([samples := self.inputs.total.new_tensor(self.samples)])
        self.samples = round(ranks * float(samples))

    def add(self, x: Tensor, vector: Tensor, share: float, geometry: Spacing | None = None) -> None:
        """`share` is this batch's part of all the samples. A `vector` of zeros counts every row."""
        vector = self.product.outputs(vector)
        sizes = torch.linalg.vector_norm(vector, dim=(0, 2), dtype=self.inputs.total.dtype)
        largest = sizes.max()
        weights = sizes / largest if self.convolves else sizes.sign()
        weights = weights.where(largest > 0, 1 + largest)  # a NaN is for the caller to notice
        columns = max(self.inputs.widest, self._outputs.widest)
        wanted = max(share * max(ENOUGH_ROWS, ROWS_A_COLUMN * columns), 1)
        chances = (weights * (wanted / weights.sum())).clamp(max=1)
        counted = weights != 0
        chances = chances.where(counted.sum() > wanted, counted)
        # Evenly spaced in their order, the rows would fall into step with an image's width.
        rows = (~(torch.rand_like(chances) >= chances)).nonzero()[:, 0]
        if len(rows):
            weights = weights * (counted.sum() / weights.sum())
            patches = self.product.unbuilt_inputs(x, rows, geometry)
            self.inputs.add(patches, weights[rows] / chances[rows])
            # A rare row has a tiny vector and a huge weight, so the two are joined first.
            scaled = vector[:, rows] / chances[rows, None].sqrt()
            self._outputs.add(scaled, torch.ones_like(chances[rows]))


def kronecker_factors(
    model: nn.Module,
    layers: Mapping[str, Layer],
    batches: Iterable[Batch],
    samples: int,
    estimator: Estimator,
    most_entries: int = MOST_ENTRIES,
    reading: Reading | None = None,
) -> dict[str, Factors]:
    """For the weights that `layers` name. `samples` is about how many the batches have."""
    tensors, task = named_tensors(model), estimator.task
    weights = {name: tensors[name] for name in layers}
    factors = {name: Factors(layers[name], w, most_entries) for name, w in weights.items()}
    like = next(tensor for tensor in tensors.values() if tensor.is_floating_point())
    with torch.inference_mode(False), torch.enable_grad(), differentiating(model, []):
        for batch in filter(lambda batch: batch.samples, map(task.without_ignored, batches)):
            watcher = _FactorWatcher(factors, like, batch.samples, batch.samples / samples, reading)
            with task.steady(model), Intercepting(weights, watcher):
                outputs = task.run(model, batch := batch.cloned())
            list(estimator.through_loss(outputs, batch, [watcher.anchor]))  # the hooks do the work
            del outputs
            watcher.add_unreached()
            for found in factors.values():
                found.samples += batch.samples
    return factors


class _FactorWatcher:
    """Adding `anchor` makes a copy that no later step in place can hide from its hook."""

    def __init__(
        self,
        factors: Mapping[str, Factors],
        like: Tensor,
        samples: int,
        share: float,
        reading: Reading | None,
    ) -> None:
        self._factors, self._samples, self._share, self._reading = factors, samples, share, reading
        self.anchor = like.new_zeros((), requires_grad=True)
        self._unreached: dict[str, list[Callable[[], None]]] = {}

    def product(self, name: str, x: Tensor, run: LayerCall) -> Tensor:
        if not x.numel():  # an expert that got no tokens, or a detector that found nothing
            return run(x)
        x = x + self.anchor
        if self._reading and x.requires_grad:
            x.register_hook(partial(self._read, name, x.detach()))
        y = run(x) + self.anchor
        self._watch(name, x, y, run.geometry)
        return y

    def recur(self, name: str, driven: Tensor, weight: Tensor, *args: Any) -> list[Tensor]:
        driven, (bias, state, kind) = driven + self.anchor, args
        results = recur(driven, weight, *args)
        if name:
            x, passed = torch.cat([state[0][None], results[0][:-1]]).detach(), None
            if kind == "gru":  # a third of this product enters through the reset gate
                reset = (driven.detach() + functional.linear(x, weight, bias)).chunk(3, -1)[0]
                passed = functional.pad(reset.sigmoid(), (2 * reset.shape[-1], 0), value=1)
            self._watch(name, x, driven, passed=passed)
        return results

    def add_unreached(self) -> None:
        """A layer that the loss does not depend on has no curvature, but can still be repaired."""
        for calls in self._unreached.values():
            for add in calls:
                add()
        self._unreached.clear()

    def _watch(
        self,
        name: str,
        x: Tensor,
        y: Tensor,
        geometry: Spacing | None = None,
        passed: Tensor | None = None,
    ) -> None:
        add = partial(self._factors[name].add, x.detach(), share=self._share, geometry=geometry)
        without_vector = partial(add, y.new_zeros(()).expand(y.shape))

        def reached(vector: Tensor) -> None:
            if vector.any():
                self._unreached.pop(name, None)
                add(vector if passed is None else vector * passed)

        if y.requires_grad:
            self._unreached.setdefault(name, []).append(without_vector)
            y.register_hook(reached)
        else:
            without_vector()

    def _read(self, name: str, x: Tensor, vector: Tensor) -> None:
        assert self._reading is not None
        self._reading(name, self._factors[name], x, vector, self._samples)
