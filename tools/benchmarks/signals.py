"""A bf16-mixed step of the 1-D ResNet-33, with and without the Fourier form of its convolutions."""

from contextlib import nullcontext

import torch

from bayesnas.kernels.substitutes import substitutes_for
from bayesnas.models.resnet import resnet33
from bayesnas.runs.memory import reusing_memory
from tools.benchmarks.timing import median_seconds, relative_error

BATCH, WINDOW = 16, 3000


@reusing_memory()
def measure(device):
    torch.manual_seed(0)
    model, windows = resnet33(dropout=0).to(device), torch.randn(BATCH, 1, WINDOW, device=device)
    optimizer = torch.optim.SGD(model.parameters(), 0, 0.9, fused=True)
    seconds, outputs = [], {}
    for context in nullcontext(), substitutes_for(model, autocast=True):

        def step(context=context):
            with torch.autocast(device, torch.bfloat16), context:
                outputs[context] = model(windows).float()
            optimizer.zero_grad()
            outputs[context].square().mean().backward()
            optimizer.step()

        seconds.append(median_seconds(step, device, repeats=3, warmups=3))
    with torch.no_grad():
        in_float32 = model(windows)
    plain_error, error = (relative_error([ours], [in_float32]) for ours in outputs.values())
    return {
        "windows/s": BATCH / seconds[1],
        "speed/plain": seconds[0] / seconds[1],
        "error": error,
        "plain error": plain_error,
        "ok": error < 3 * plain_error,
    }


def run(device):
    yield measure(device)
