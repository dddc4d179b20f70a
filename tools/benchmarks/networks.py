"""Whole networks on a device against their float64 forms on the CPU, which use no fused kernel."""

import copy
from functools import partial

import torch
from torch.nn import functional

from bayesnas.curvature import gate_curvature, hessian_diagonal
from bayesnas.models.architecture import Architecture
from bayesnas.models.cells import FoundNetwork, space
from bayesnas.models.links import Layout
from bayesnas.models.supernet import Supernet
from tools.benchmarks.timing import relative_error

SHAPE = 3, 16, 16
# Bfloat16 flips many ReLUs; a wrong kernel is off by about 1.
TOLERANCES = {torch.float32: 1e-2, torch.bfloat16: 0.5}


def gradients(model, inputs):
    outputs = model(inputs)
    loss = functional.cross_entropy(outputs, torch.arange(len(inputs), device=inputs.device) % 10)
    return torch.autograd.grad(loss, list(model.parameters()))


def curvature(estimate, method, model, inputs):
    torch.optim.swa_utils.update_bn([inputs], model)
    return list(estimate(model, [(inputs, None)], method=method).values())


def cases():
    torch.manual_seed(0)
    supernet = Supernet(space("darts", SHAPE, 10, cells=3, channels=8, nodes=2))
    supernet.balance()
    cells = {kind: links[::2] for kind, links in supernet.model.architecture.cells.items()}
    found = FoundNetwork(Architecture(cells, Layout(SHAPE, 10, cells=3, channels=12)))
    for name in ("tree", "nasbench201"):
        other = Supernet(space(name, SHAPE, 10, cells=3, channels=8))
        yield f"{name} supernet gradients", other, gradients, torch.float32
    yield "supernet gradients", supernet, gradients, torch.float32
    yield "found network gradients", found, gradients, torch.float32
    yield "found network gradients", found, gradients, torch.bfloat16
    for method in ("exact", "diagonal"):
        yield f"{method} gates", supernet, partial(curvature, gate_curvature, method), torch.float32
        yield (
            f"{method} weights",
            found,
            partial(curvature, hessian_diagonal, method),
            torch.float32,
        )


def run(device):
    torch.backends.cudnn.allow_tf32 = False
    for name, model, compute, dtype in cases():
        inputs = torch.randn(16, *SHAPE)
        wanted = compute(copy.deepcopy(model).double(), inputs.double())
        placed = (
            x.to(device, memory_format=torch.channels_last) for x in (copy.deepcopy(model), inputs)
        )
        with torch.autocast(device, enabled=dtype == torch.bfloat16, dtype=torch.bfloat16):
            actual = compute(*placed)
        error = relative_error([x.cpu() for x in actual], wanted)
        yield {"case": f"{name}, {dtype}", "error": error, "ok": error <= TOLERANCES[dtype]}
