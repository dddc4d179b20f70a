"""Find the layers that int8 harms, and keep them in floating point."""

from collections.abc import Sequence

import numpy as np
import onnx
from onnx.numpy_helper import to_array

from bayesnas.deploy.comparison import divergence
from bayesnas.deploy.floating import Built
from bayesnas.deploy.int8 import STATIC, Quantiser
from bayesnas.deploy.runtime import OnnxModule, open_session
from bayesnas.task import Batch, Task
from bayesnas.task.batch import tensors_in

MOST_OUTPUTS = 2**26  # that are held for comparison; a language model has many for each sample
LEVELS = 255


def harmless_int8(
    built: Built, batches: Sequence[Batch], task: Task, tolerance: float
) -> tuple[bytes | None, list[str]]:
    """A file within `tolerance` of the float one, if any is, and the layers that it leaves alone.

    A trial is slow, so the noisiest 1, 2, 4... layers are left out until one succeeds.
    """
    calls = [task.for_inference(batch) for batch in batches]
    quantiser, expected, held = Quantiser(built.content, calls), [], 0
    for call in calls:
        expected.append(outputs := call.run(built.module))
        if (held := held + sum(x.numel() for x in tensors_in(outputs))) > MOST_OUTPUTS:
            break
    allowed = tolerance * sum(batch.samples for batch in batches[: len(expected)])

    def harmless(content: bytes) -> bool:
        file, total = OnnxModule(content), 0.0
        for batch, call, wanted in zip(batches, calls, expected, strict=False):
            total += batch.samples * divergence(task, call.run(file), wanted, batch)
            if total > allowed:
                return False
        return True

    in_float: list[str] = []
    ranked: list[str] = []
    while len(in_float) < len(quantiser.layers):
        if harmless(content := quantiser(in_float)):
            return content, _modules(in_float)
        ranked = ranked or _noisiest_first(quantiser)
        step = min(max(len(in_float), 1), max(len(ranked) // 4, 1))
        in_float = ranked[: len(in_float) + step]
    return None, _modules(in_float)


def _modules(nodes: list[str]) -> list[str]:
    return list(dict.fromkeys(name.rpartition("/")[0] or name for name in nodes))


def _noisiest_first(quantiser: Quantiser) -> list[str]:
    """From one run of the float file, with what each layer reads and writes as outputs."""
    watched, layers = onnx.ModelProto(), quantiser.layers
    watched.CopyFrom(quantiser.model)
    names = list({name for node, _ in layers.values() for name in (node.input[0], node.output[0])})
    present = {value.name for value in watched.graph.output}
    watched.graph.output.extend(onnx.ValueInfoProto(name=x) for x in names if x not in present)
    arrays = open_session(watched.SerializeToString()).run(names, quantiser.feeds[0])
    values = dict(zip(names, arrays, strict=True))

    def noise(name: str) -> float:
        node, weight = layers[name]
        return _noise(node.op_type, to_array(weight), values[node.input[0]], values[node.output[0]])

    return sorted(layers, key=noise, reverse=True)


def _noise(kind: str, weight: np.ndarray, inputs: np.ndarray, outputs: np.ndarray) -> float:
    """The share of rounding noise in the outputs' variance, as a mean over channels.

    Rounding to steps of `s` adds a variance of `s^2 / 12`, and one outlier widens all steps.
    """

    def rounding(x: np.ndarray) -> float:
        return float(np.ptp(x) / LEVELS) ** 2 / 12

    def rows(x: np.ndarray, axis: int) -> np.ndarray:
        return np.moveaxis(x, axis, 0).reshape(x.shape[axis], -1)

    variance = rows(outputs, 1 if kind in STATIC else -1).var(1)
    added = np.full_like(variance, rounding(inputs))
    if kind in STATIC:
        added = added * np.square(rows(weight, 0)).sum(1) + rounding(outputs)
    elif kind == "MatMul":
        added = added * np.square(rows(weight, -1)).sum(1)
    return float((added / (added + variance + 1e-30)).mean())
