"""Training steps of supernets and found networks, beside their plain forms."""

from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch.nn import functional

from bayesnas.curvature import gate_curvature
from bayesnas.data.stems import stem_for
from bayesnas.models.architecture import Architecture
from bayesnas.models.cells import FoundNetwork, space
from bayesnas.models.genotype import from_genotype
from bayesnas.models.links import Layout
from bayesnas.models.supernet import Supernet
from bayesnas.runs.memory import reusing_memory
from bayesnas.task import Task
from tools.benchmarks import plain_found, plain_supernet, plain_tree
from tools.benchmarks.timing import in_new_process, median_seconds, peak_megabytes, relative_error


class Case(NamedTuple):
    network: str
    batch: int
    cells: int
    channels: int
    pixels: int
    goal: float  # times the plain form's speed


SUPERNETS = {
    "standard": Case("darts", 32, 8, 16, 32, 5),
    "small": Case("darts", 8, 5, 8, 16, 2),
    "odd": Case("darts", 20, 5, 21, 27, 2),
    "batch 256": Case("darts", 256, 5, 16, 16, 2),
}
TREES = {"standard": Case("tree", 16, 54, 16, 32, 2), "odd": Case("tree", 40, 9, 11, 27, 2)}
FOUND = {
    "CIFAR-10": Case("found", 32, 20, 36, 32, 2),
    "ImageNet": Case("found", 8, 14, 48, 224, 2),
    "odd": Case("found", 20, 8, 21, 27, 2),
    "batch 256": Case("found", 256, 8, 16, 16, 2),
}
# The second-order cell of Liu, Simonyan and Yang (2019), which was not found or tuned here.
DARTS_CELL = """Genotype(
    normal=[('sep_conv_3x3', 0), ('sep_conv_3x3', 1), ('sep_conv_3x3', 0), ('sep_conv_3x3', 1),
        ('sep_conv_3x3', 1), ('skip_connect', 0), ('skip_connect', 0), ('dil_conv_3x3', 2)],
    normal_concat=[2, 3, 4, 5],
    reduce=[('max_pool_3x3', 0), ('max_pool_3x3', 1), ('skip_connect', 2), ('max_pool_3x3', 1),
        ('max_pool_3x3', 0), ('skip_connect', 2), ('skip_connect', 2), ('max_pool_3x3', 1)],
    reduce_concat=[2, 3, 4, 5])"""
PLAIN, LAST, COMPILED, OURS = "plain", "channels-last", "compiled", "BayesNAS"
# Of outputs and gradients. Float32 rounding flips a few ReLUs, and a deep untrained network
# amplifies that, so three times the plain form's own error passes too.
TOLERANCES = 1e-4, 2e-2


def setup(case, device):
    torch.manual_seed(0)
    sample = 3, case.pixels, case.pixels
    if case.network == "found":
        layout = Layout(sample, 10, case.cells, case.channels, stem_for(sample))
        tuned = FoundNetwork(Architecture(from_genotype(DARTS_CELL), layout))
    else:
        tuned = Supernet(space(case.network, sample, 10, cells=case.cells, channels=case.channels))
    if case.network == "darts":
        torch.nn.init.uniform_(tuned.gate.weight, 0.3, 0.6)
    inputs, targets = torch.randn(case.batch, *sample), torch.randint(10, (case.batch,))
    return tuned.to(device), inputs.to(device), targets.to(device)


def plain_copy(case, tuned):
    """With pairs of its parameters and ours. The plain tree has no gates to pay for."""
    if case.network == "darts":
        plain = plain_supernet.plain_copy(tuned)
        return plain, plain_supernet.parameter_pairs(plain, tuned)
    ours, module = (tuned.model, plain_tree) if case.network == "tree" else (tuned, plain_found)
    plain = module.plain_copy(ours)
    return plain, list(zip(plain.parameters(), ours.parameters(), strict=True))


def measure(contender, case, device, repeats):
    model, inputs, targets = setup(case, device)
    if contender != OURS:
        model = plain_copy(case, model)[0].to(device)
    if contender != PLAIN:
        model, inputs = (x.to(memory_format=torch.channels_last) for x in (model, inputs))
    if contender == COMPILED:
        # Edges of one shape share their code. The whole network has 112 times as much to compile.
        torch._dynamo.config.recompile_limit = 64
        for module in model.modules():
            if isinstance(module, plain_supernet.Mixed):
                module.compile(dynamic=False, fullgraph=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, fused=True)

    def step():
        optimizer.zero_grad()
        functional.cross_entropy(model(inputs), targets).backward()
        optimizer.step()

    # As in our commands. The tuned rivals get the same.
    with nullcontext() if contender == PLAIN else reusing_memory():
        figures = {"seconds": median_seconds(step, device, repeats), "MB": peak_megabytes(device)}
    if isinstance(model, Supernet):
        batches = [(inputs, targets)]  # a search has its task already, and so runs no trial
        figures["curvature"] = median_seconds(
            lambda: gate_curvature(model, batches, Task()), device, repeats, warmups=1
        )
    return figures


def errors(case, device):
    """Our outputs and gradients against the plain form in float64, and its own in float32."""
    torch.backends.cudnn.allow_tf32 = False
    tuned, inputs, targets = setup(case._replace(batch=4), device)
    (single, pairs), (double, exact_pairs) = (plain_copy(case, tuned) for _ in range(2))

    def results(model, weights, dtype):
        logits = model.to(device, dtype)(inputs.to(dtype))
        return [logits], torch.autograd.grad(functional.cross_entropy(logits, targets), weights)

    wanted = results(double, [plain for plain, _ in exact_pairs], torch.float64)
    plain_weights, our_weights = zip(*pairs, strict=True)
    return [
        list(map(relative_error, results(model, weights, torch.float32), wanted))
        for model, weights in ((tuned, our_weights), (single, plain_weights))
    ]


def run(device, cases, repeats=3):
    """Yield a row for each case: our speed, and how many times each plain form's it is."""
    for name, case in cases.items():
        standard = case == SUPERNETS["standard"] and device == "cpu"
        rivals = [PLAIN, LAST, COMPILED] if standard else [PLAIN, LAST]
        ours, *theirs = (in_new_process(measure, c, case, device, repeats) for c in (OURS, *rivals))
        speeds = {
            f"speed/{rival}": figures["seconds"] / ours["seconds"]
            for rival, figures in zip(rivals, theirs, strict=True)
        }
        row = {"case": name, "images/s": case.batch / ours["seconds"], **speeds}
        row |= {"peak MB": ours["MB"], "memory/plain": ours["MB"] / theirs[0]["MB"]}
        if "curvature" in ours:
            row["curvature/step"] = ours["curvature"] / ours["seconds"]
        own, usual = in_new_process(errors, case, device)
        row |= {"output error": own[0], "gradient error": own[1], "plain's": usual[1]}
        bounds = zip(own, usual, TOLERANCES, strict=True)
        correct = all(error <= max(3 * plain, least) for error, plain, least in bounds)
        row["ok"] = correct and row["speed/plain"] >= case.goal
        if standard:
            lean = row["memory/plain"] <= 0.5 and row["curvature/step"] <= 1.5
            row["ok"] &= lean and min(speeds.values()) >= 2
        yield row
