"""Giving a pretrained model a head for the data's classes, while the rest of it stays frozen."""

from collections import defaultdict
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from bayesnas.compress.logistic import HeadRows, fit_rows
from bayesnas.compress.probe import Hits, Probe
from bayesnas.models.factory import Blueprint
from bayesnas.models.known_classes import known_rows, wordnet_id

MOST_SAMPLES, SAMPLES_A_CLASS = 20_000, 50  # the larger of the two limits holds
NAME_SAMPLES = 16  # of each class, to see whether its name means what the head takes it for
TOP_SHARE = 0.01


class Transfer:
    """`model` is `plan`'s, built for `classes`. Its `heads` are the layers that count them."""

    def __init__(self, model: nn.Module, plan: Blueprint, classes: list[str]) -> None:
        assert plan.shape is not None
        self.model, self.classes, count = model, classes, len(classes)
        self.rows = known_rows(plan.class_names(), classes)
        self._has_head = plan.trained_classes == count
        other = plan.trained_classes if plan.trained_classes and not self._has_head else count + 1
        with torch.random.fork_rng(devices=[]):
            twin = plan.build(plan.shape, other)
        self.heads = [
            name
            for name, layer in model.named_modules()
            if isinstance(layer, nn.Linear | nn.Conv2d)
            and layer.weight.shape != twin.get_parameter(f"{name}.weight").shape
        ]
        self._donor = model if self._has_head else twin

    def pretrained_weights(self) -> dict[str, Tensor]:
        prefixes = tuple(f"{name}." for name in self.heads)
        return {k: v for k, v in self.model.state_dict().items() if not k.startswith(prefixes)}

    def adapt(self, probe: Probe) -> tuple[int, bool]:
        """Return how many rows were fitted, and whether the head has changed at all."""
        unchanged = self._has_head and self.rows == list(range(len(self.rows)))
        if self._has_head and None in self.rows:
            # The classes may be the head's own, in its order, under names that it does not know.
            samples = probe.balanced()
            hits = Hits.of(probe.logits(self.model, samples), samples.targets)
            unchanged = hits.beat_chance and hits.accuracy > 0.5
        if unchanged:
            return 0, False
        rows = self._confirmed(probe)
        free = torch.tensor([row is None for row in rows])
        if not free.all():
            self._copy(rows)
        if free.any():
            self._fit(probe, free.to(probe.device))
        return int(free.sum()), True

    def _confirmed(self, probe: Probe) -> list[int | None]:
        """A name may mislead, as `mouse` does: its row must rank high for most of its samples."""
        rows = list(self.rows)
        named = {
            index: row
            for index, row in enumerate(rows)
            if row is not None and not wordnet_id(self.classes[index])
        }
        if not named:
            return rows
        samples = probe.balanced(NAME_SAMPLES * len(rows))
        samples = samples.subset(
            torch.isin(samples.targets, torch.tensor([*named])).nonzero()[:, 0]
        )
        if not len(samples.targets):
            return rows
        logits = probe.logits(self._donor.to(probe.device), samples)
        best = logits.topk(max(1, round(TOP_SHARE * logits.shape[1]))).indices
        for index, row in named.items():
            if best[samples.targets == index].eq(row).any(1).double().mean() < 0.5:
                rows[index] = None
        return rows

    @torch.no_grad()
    def _copy(self, rows: list[int | None]) -> None:
        known = [index for index, row in enumerate(rows) if row is not None]
        for head in self.heads:
            for name, ours in self.model.get_submodule(head).named_parameters():
                theirs = self._donor.get_parameter(f"{head}.{name}")
                ours[known] = theirs[[row for row in rows if row is not None]].to(ours)

    def _fit(self, probe: Probe, free: Tensor) -> None:
        samples = probe.balanced(max(MOST_SAMPLES, SAMPLES_A_CLASS * len(free)))
        seen: dict[nn.Module, list[Tensor]] = defaultdict(list)
        maps: dict[nn.Module, Tensor] = {}

        def note(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            maps[layer] = x = inputs[0]
            x = x.movedim(1, -1) if isinstance(layer, nn.Conv2d) else x
            seen[layer].append(x.reshape(len(x), -1, x.shape[-1]).mean(1))

        with ExitStack() as hooks:
            for head in self.heads:
                hooks.enter_context(self.model.get_submodule(head).register_forward_pre_hook(note))
            probe.logits(self.model, samples)
        for layer, parts in seen.items():
            assert isinstance(layer, nn.Linear | nn.Conv2d)
            weight, bias = layer.weight.data, None if layer.bias is None else layer.bias.data
            start = HeadRows(weight.flatten(1), bias, free)
            fitted = fit_rows(torch.cat(parts), samples.targets.to(free.device), start)
            weight.copy_(fitted.weight.view(weight.shape))
            if bias is not None and fitted.bias is not None:
                bias.copy_(fitted.bias)
                if isinstance(layer, nn.Conv2d) and maps[layer][0, 0].numel() > 1 and free.all():
                    # SqueezeNet rectifies its logits before it pools them. A shift of them all
                    # keeps that from mattering, and changes no probability.
                    bias -= layer(maps[layer]).detach().min()
