"""Default settings on small models that they were not tuned for, scored on separate test data.

    python -m tools.benchmarks.defaults [compress | search] [--first SEED] [--count N]

A compression must be no worse than its own `epochs=0` result, and at 90% of the MACs lose at most
1 point of accuracy or 5% of its error. A search must be no worse than the worst of three plain
trainings of the layers that it chose.
"No worse" allows two standard errors of the paired difference.
"""

import argparse
import sys

import torch

from bayesnas.compress import compress
from bayesnas.engine.hardware import Hardware
from bayesnas.engine.observer import Observer
from bayesnas.engine.workload import Customs
from bayesnas.search.pipeline import Search
from bayesnas.search.settings import SearchSettings
from tools.benchmarks.small_tasks import Conditions, Small, fit, trained
from tools.benchmarks.table import report

COUNTS = {"compress": 40, "search": 20}


def no_worse(errors, others):
    gaps = errors - others
    return bool(gaps.mean() <= 2 * gaps.std() / len(gaps) ** 0.5)


def shown(errors, conditions):
    """Per cent wrong, or the root mean squared error."""
    return float(100 * errors.mean() if conditions.classifies else errors.mean().sqrt())


def compression(seed, device="cpu"):
    conditions = Conditions.drawn(seed)
    training, test = conditions.data()
    model, test = trained(conditions, *training), conditions.scaled(*test)
    loader = conditions.loader(*conditions.scaled(*training))
    dense = shown(conditions.errors(model, *test), conditions)
    row = {"seed": seed, "model": str(conditions), "dense": dense, "ok": True}
    for share in 0.9, 0.5:
        options = {"budget": share, "loss": conditions.loss, "device": device, "progress": False}
        cut, usual = (compress(model, loader, **options, **own) for own in ({"epochs": 0}, {}))
        alone, errors = (conditions.errors(result.model, *test) for result in (cut, usual))
        row[f"{share:.0%} cut"], row[f"{share:.0%}"] = (
            shown(x, conditions) for x in (alone, errors)
        )
        allowed = max(1.05 * dense, dense + conditions.classifies)
        row["ok"] &= no_worse(errors, alone) and (share < 0.9 or row["90%"] <= allowed)
    return row


def search(seed, device="cpu"):
    conditions = Conditions.drawn(seed)
    training, test = (conditions.scaled(*pair) for pair in conditions.data())
    settings, customs = SearchSettings(device=device), Customs(conditions.loss, split=True)
    model, loader = Small(conditions, choices=True), conditions.loader(*training)
    with Hardware(settings).isolated() as hardware:
        job = Search(model, loader, settings, hardware, customs)
        found = job.run(Observer())
    errors, plain = conditions.errors(found.model, *test), []
    for again in range(3):
        torch.manual_seed(again)
        model = Small(conditions, choices=True)
        model.choice = model.choice.candidates[found.chosen["choice"][0]]
        options = settings.lr, settings.momentum, 0, settings.weight_decay
        optimizer = torch.optim.SGD(model.parameters(), *options)
        fit(model, optimizer, *training, job.trainer.total, max(conditions.batch, 2))
        plain.append(conditions.errors(model, *test).nan_to_num(1e30))
    plain.sort(key=torch.mean)
    return {
        "seed": seed,
        "model": str(conditions),
        "found": shown(errors, conditions),
        "plain, best": shown(plain[0], conditions),
        "plain, worst": shown(plain[-1], conditions),
        "ok": no_worse(errors, plain[-1]),
    }


def run(device, parts=COUNTS, first=0, count=None):
    for part in parts:
        # The searches take every other seed of a row of kinds, to span the same sizes of data.
        step = 1 if part == "compress" else 2
        for index in range(count or COUNTS[part]):
            seed = first + index // 4 * 4 * step + index % 4 + 4 * (step - 1)
            row = (compression if part == "compress" else search)(seed, device)
            print(
                *(f"{v:.3g}" if isinstance(v, float) else v for v in row.values()),
                sep=" | ",
                file=sys.stderr,
                flush=True,
            )
            yield row


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=[*COUNTS, []])
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int)
    given = parser.parse_args()
    rows = run("cpu", given.parts or COUNTS, given.first, given.count)
    sys.exit(not report("defaults", rows, as_json=False))
