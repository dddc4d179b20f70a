"""What onnxruntime's speed depends on: modules to time, and the widths that waste nothing."""

from functools import cache

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch import nn

from bayesnas.deploy.conversion import file_of
from bayesnas.deploy.floating import build
from bayesnas.deploy.int8 import Quantiser
from bayesnas.deploy.portable import plain_layers, portable
from bayesnas.deploy.runtime import OnnxModule
from bayesnas.graph.latency import milliseconds
from bayesnas.task import Batch

MULTIPLES = 8, 16, 32
BASE, DEPTH, SIDE = 64, 4, 14  # of the trial networks
WORTH_CUTTING = 0.9  # their work falls to 0.83 with a step of 8, and to 0.73 with one of 16


def as_deployed(model: nn.Module, call: Batch, quantize: str | None) -> nn.Module:
    """To be timed on `call`, which is on the CPU. With int8, no layer is spared."""
    with torch.random.fork_rng([]), plain_layers():
        built = build(portable(model), call, "onnx", {})
        return OnnxModule(Quantiser(built.content, [call])()) if quantize else built.module


@cache
def fastest_multiple(convolutional: bool, quantize: str | None, samples: int) -> int:
    """Kernels pad widths to their block, so a width that fills half a block saves little.

    The trial networks are written as ONNX directly, which takes no export.
    """
    for step in MULTIPLES[:-1]:
        widths = BASE + step, BASE + 2 * step
        inputs = torch.ones(samples, BASE, SIDE, SIDE)
        call = Batch((inputs if convolutional else inputs.flatten(2).mT.contiguous(),))
        files = [_chain(width, convolutional) for width in widths]
        files = [Quantiser(file, [call])() if quantize else file for file in files]
        narrow, wide = milliseconds([OnnxModule(file) for file in files], call)
        if narrow < WORTH_CUTTING * wide:
            return step
    return MULTIPLES[-1]


def _chain(width: int, convolutional: bool) -> bytes:
    random, nodes, weights = np.random.default_rng(0), [], []
    for layer in range(DEPTH):
        reads = width if layer else BASE
        shape = (width, reads, 3, 3) if convolutional else (reads, width)
        weights.append(numpy_helper.from_array(random.random(shape, np.float32), f"w{layer}"))
        edges = [f"x{layer}", f"w{layer}"], [f"x{layer + 1}"], f"layer{layer}"
        conv = helper.make_node("Conv", *edges, pads=[1] * 4)
        nodes.append(conv if convolutional else helper.make_node("MatMul", *edges))
    first, last = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [None] * (3 + convolutional))
        for name in ("x0", f"x{DEPTH}")
    )
    return file_of(helper.make_graph(nodes, "trial", [first], [last], weights))
