"""A training step of the whole DARTS supernet, tuned against plain, and a gate-curvature pass."""

from typing import NamedTuple

import torch
from torch.nn import functional

from bayesnas.curvature import gate_curvature
from bayesnas.models.cells import space
from bayesnas.models.supernet import Supernet
from tools.benchmarks.plain_supernet import parameter_pairs, plain_copy
from tools.benchmarks.timing import in_new_process, median_seconds, peak_megabytes, relative_error


class Shape(NamedTuple):
    batch: int = 32
    cells: int = 8
    channels: int = 16
    pixels: int = 32


SHAPES = {"standard": Shape(), "small": Shape(8, 5, 8, 16), "odd": Shape(20, 5, 21, 27)}
CONTENDERS = ("plain", "plain, channels-last", "BayesNAS")
# Float32 rounding flips a few ReLUs and maxima, and that moves gradients more than outputs.
TOLERANCES = {"output error": 1e-4, "gradient error": 1e-2}


def setup(shape, device):
    torch.manual_seed(0)
    sample = 3, shape.pixels, shape.pixels
    tuned = Supernet(space("darts", sample, 10, cells=shape.cells, channels=shape.channels))
    torch.nn.init.uniform_(tuned.gate.weight, 0.3, 0.6)
    inputs, targets = torch.randn(shape.batch, *sample), torch.randint(10, (shape.batch,))
    return tuned.to(device), inputs.to(device), targets.to(device)


def measure(contender, shape, device, repeats):
    model, inputs, targets = setup(shape, device)
    if contender.startswith("plain"):
        model = plain_copy(model).to(device)
    if contender != "plain":
        model, inputs = (x.to(memory_format=torch.channels_last) for x in (model, inputs))
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, fused=True)

    def step():
        optimizer.zero_grad()
        functional.cross_entropy(model(inputs), targets).backward()
        optimizer.step()

    figures = {"seconds": median_seconds(step, device, repeats), "MB": peak_megabytes(device)}
    if contender == "BayesNAS":
        batches = [(inputs, targets)]
        figures["curvature"] = median_seconds(
            lambda: gate_curvature(model, batches), device, repeats
        )
    return figures


def errors(shape, device):
    torch.backends.cudnn.allow_tf32 = False
    tuned, inputs, targets = setup(shape, device)
    plain = plain_copy(tuned).to(device)
    outputs = []
    for model in (tuned, plain):
        logits = model(inputs)
        functional.cross_entropy(logits, targets).backward()
        outputs.append([logits.detach()])
    plain_grads, grads = zip(
        *((a.grad, b.grad) for a, b in parameter_pairs(plain, tuned)), strict=True
    )
    return {
        "output error": relative_error(*outputs),
        "gradient error": relative_error(grads, plain_grads),
    }


def run(device, shapes=tuple(SHAPES), repeats=5):
    """Yield a row of figures for each shape and contender."""
    for name in shapes:
        shape = SHAPES[name]
        figures = {c: in_new_process(measure, c, shape, device, repeats) for c in CONTENDERS}
        plain = figures["plain"]
        for contender, own in figures.items():
            row = {
                "case": f"{name}: {contender}",
                "images/s": shape.batch / own["seconds"],
                "speed/plain": plain["seconds"] / own["seconds"],
                "peak MB": own["MB"],
                "memory/plain": own["MB"] / plain["MB"],
            }
            if "curvature" in own:
                row["curvature/step"] = own["curvature"] / own["seconds"]
                row |= in_new_process(errors, shape, device)
                row["ok"] = all(row[key] <= most for key, most in TOLERANCES.items())
                if (name, device) == ("standard", "cpu"):
                    fast = row["speed/plain"] >= 3 and row["curvature/step"] <= 1.5
                    row["ok"] &= fast and row["memory/plain"] <= 1
            yield row
