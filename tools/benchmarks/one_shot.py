"""Compression without training on pretrained models, beside peers with the same data and size.

    python -m tools.benchmarks.one_shot DATA [NAME ...] [--seeds 0 1 2]

`DATA` has `sst2/`, `wikitext-2-raw/` and `imagenet-1000/`. A seed draws the calibration sample.
Torch-Pruning gets its best score and ranking by the loss on a tenth of that sample. To save time,
its gradients and that loss are computed under bfloat16 autocast.
"""

import argparse
import copy
import json
import time
from pathlib import Path

import torch

from bayesnas.compress import Budget, compress
from bayesnas.graph.cost import count_macs, count_params
from bayesnas.kernels.cpu_products import fast_products
from bayesnas.runs.memory import reusing_memory
from bayesnas.surgery.prunable import Prunable
from bayesnas.task import task_for
from tools.benchmarks.one_shot_peers import LeastSquares, group_scores, torch_pruning_variants
from tools.benchmarks.pretrained import CASES


def fractions(case, task, batch):
    """Each share of the blocks' MACs, as a fraction of all."""
    call = task.for_inference(batch)
    blocks = count_macs(case.blocks, call) / count_macs(case.model, call) if case.blocks else 1
    return {share: 1 - (1 - share) * blocks for share in case.shares}


def epoch_seconds(model, task, batches):
    """Of dense training by SGD, from a tenth of the batches."""
    model, some = copy.deepcopy(model).train(), batches[4::10] or batches[:1]
    optimizer = torch.optim.SGD(model.parameters(), 1e-5, momentum=0.9)
    for batch in [batches[0], None, *some]:  # the first step allocates
        if batch is None:
            start = time.process_time()
            continue
        optimizer.zero_grad()
        task.figures(task.run(model, batch), batch).loss.backward()
        optimizer.step()

    def size(batches):
        return sum(batch.inputs()[0].numel() for batch in batches)

    return (time.process_time() - start) * size(batches) / size(some)


@torch.no_grad()
def ours(case, raw, seed, targets):
    """One call gives all the sizes."""
    least, *others = sorted(targets.values())
    start = time.process_time()
    result = compress(case.model, raw, budget=Budget(macs=least), sizes=others, epochs=0, seed=seed)
    seconds, models = time.process_time() - start, result.sizes | {least: result.model}
    for share, fraction in targets.items():
        with fast_products():
            score = case.score(model := models[fraction])
        yield {"share": share, "ours": score, "params": count_params(model), "s": seconds}


def peers(case, task, batches, targets):
    batches = [batches[place] for place in torch.randperm(len(batches))]
    network = Prunable(case.model, batches[0], task)
    network.model.to(memory_format=torch.channels_last)
    held = max(1, len(batches) // 10)
    with torch.autocast("cpu", torch.bfloat16):
        scores = group_scores(network, batches[held:])
    least_squares = LeastSquares(network, batches[held:])

    @torch.no_grad()
    @torch.autocast("cpu", torch.bfloat16)
    def loss(variant):
        return sum(task.figures(task.run(variant[1], b), b).loss for b in batches[:held])

    for share, fraction in targets.items():

        def fits(keep, fraction=fraction):
            return network.share(keep) <= fraction

        variant, best = min(torch_pruning_variants(network, scores, batches[held:], fits), key=loss)
        with torch.no_grad():
            theirs = [case.score(model) for model in (best, least_squares.model(fits))]
        yield {"share": share, "Torch-Pruning": theirs[0], "variant": variant, "OSSCAR": theirs[1]}


def run(data, name, seeds, sides):
    case = CASES[name](data)
    case.model.eval()
    if "dense" in sides:
        with torch.no_grad(), fast_products():
            yield {"dense": case.score(case.model)}
    for seed in seeds:
        torch.manual_seed(seed)
        raw = case.batches(seed)
        task = task_for(case.model, raw[0], None)
        batches = list(map(task.load, raw))
        targets = fractions(case, task, batches[0])
        if "ours" in sides:
            timed = {"seed": seed, "s an epoch": epoch_seconds(case.model, task, batches)}
            yield from (timed | row for row in ours(case, raw, seed, targets))
        if "peers" in sides:
            with reusing_memory(), fast_products():
                yield from ({"seed": seed} | row for row in peers(case, task, batches, targets))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("names", nargs="*", choices=[*CASES, []])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    sides = ["dense", "ours", "peers"]
    parser.add_argument("--sides", nargs="+", default=sides, choices=sides)
    given = parser.parse_args()
    for name in given.names or CASES:
        for row in run(given.data, name, given.seeds, given.sides):
            rounded = {key: round(x, 4) if isinstance(x, float) else x for key, x in row.items()}
            print(json.dumps({"model": name} | rounded), flush=True)
