"""Find the layers that int8 harms, and keep them in floating point."""

from collections.abc import Sequence

import torch

from bayesnas.deploy.comparison import divergence
from bayesnas.deploy.floating import Built
from bayesnas.deploy.int8 import Quantiser
from bayesnas.deploy.runtime import OnnxModule
from bayesnas.deploy.sensitivity import ROUNDED_LAYER, switchable
from bayesnas.task import Batch, Task
from bayesnas.task.batch import tensors_in

MOST_OUTPUTS = 2**26  # that are held for comparison; a language model has many for each sample
AIM = 0.8  # of the tolerance, as the layers' harms add up only roughly


def harmless_int8(
    built: Built, batches: Sequence[Batch], task: Task, tolerance: float
) -> tuple[bytes | None, list[str]]:
    """A file within `tolerance` of the float one, if any is, and the layers that it leaves alone.

    A trial is slow, so each failure leaves out as many layers as should account for its excess.
    """
    calls = [task.for_inference(batch) for batch in batches]
    quantiser, expected, held = Quantiser(built.content, calls), [], 0
    for call in calls:
        expected.append(outputs := call.run(built.module))
        if (held := held + sum(x.numel() for x in tensors_in(outputs))) > MOST_OUTPUTS:
            break

    def harm(content: bytes) -> float:
        file, compared = OnnxModule(content), list(zip(batches, calls, expected, strict=False))
        total = sum(x.samples * divergence(task, call.run(file), y, x) for x, call, y in compared)
        return total / sum(x.samples for x, _, _ in compared)

    in_float: list[str] = []
    alone: dict[str, float] = {}
    trials = 0
    while len(in_float) < len(quantiser.layers):
        if (found := harm(content := quantiser(in_float))) <= tolerance:
            return content, _modules(in_float)
        alone = alone or _harm_of_each(quantiser, batches[0], task)
        rest = sorted(alone.keys() - set(in_float), key=lambda name: (alone[name], name))
        sums = torch.tensor([alone[name] for name in rest]).cumsum(0)
        staying = int((sums <= sums[-1] * AIM * tolerance / found).sum())
        in_float += reversed(rest[max(min(staying, len(rest) - 2**trials), 0) :])
        trials += 1
    return None, _modules(in_float)


def _harm_of_each(quantiser: Quantiser, batch: Batch, task: Task) -> dict[str, float]:
    file, call = OnnxModule(switchable(quantiser)), task.for_inference(batch)

    def outputs(place: int) -> object:
        return file(*call.inputs(), **{ROUNDED_LAYER: torch.tensor(place)})

    expected = outputs(-1)
    return {
        name: divergence(task, outputs(place), expected, batch)
        for place, name in enumerate(quantiser.layers)
    }


def _modules(nodes: list[str]) -> list[str]:
    return list(dict.fromkeys(name.rpartition("/")[0] or name for name in nodes))
