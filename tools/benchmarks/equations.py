"""Whether the exact equations come out with default settings, beside PySINDy if it is installed.

python -m tools.benchmarks.equations [SYSTEM ...] [--json] [--show]
"""

import argparse
import math
import sys
import time
from importlib.util import find_spec

from bayesnas.identify import identify_equations
from tools.benchmarks.equations_systems import EXAMPLES, UNSEEN, coefficient_error, load
from tools.benchmarks.table import report

SYSTEMS = [*EXAMPLES, *UNSEEN]
SEEDS = range(5)
LEAST_EXACT, MOST_SECONDS = 4, 120


def ours(data, seed):
    found = identify_equations(data.columns, data.inputs, data.outputs, space=data.space, seed=seed)
    return {output: equation.text for output, equation in found.items()}


def measure(name, identify, show):
    limit, errors, seconds = 0.05 if name == "noisy_lorenz" else 0.01, [], []
    for seed in SEEDS:
        data, truth = load(name, seed)
        start = time.process_time()
        found = identify(data, seed)
        seconds.append(time.process_time() - start)
        errors.append(max(coefficient_error(found[output], truth[output]) for output in truth))
        if show:
            print(name, seed, found, file=sys.stderr)
    exact = [error for error in errors if math.isfinite(error)]
    return {
        "exact terms": len(exact),
        "within the limit": sum(error <= limit for error in errors),
        "worst coefficient, %": f"{100 * min(exact):.2g} to {100 * max(exact):.2g}"
        if exact
        else "",
        "least CPU s": min(seconds),
        "most CPU s": max(seconds),
    }


def run(device="cpu", names=SYSTEMS, show=False):
    """The networks are too small for any device but the CPU."""
    for name in names:
        row = measure(name, ours, show)
        passed = row["within the limit"] >= LEAST_EXACT and row["most CPU s"] <= MOST_SECONDS
        yield {"system": name, "method": "BayesNAS", **row, "ok": passed}
        if find_spec("pysindy"):
            from tools.benchmarks.equations_peer import identify

            yield {"system": name, "method": "PySINDy", **measure(name, identify, show)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of {', '.join(SYSTEMS)}; else all")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--show", action="store_true", help="print every equation")
    given = parser.parse_args()
    if unknown := set(given.names) - set(SYSTEMS):
        parser.error(f"no system is named {', '.join(unknown)}")
    rows = run(names=given.names or SYSTEMS, show=given.show)
    return 0 if report(f"equations, {len(SEEDS)} seeds", rows, given.json) else 1


if __name__ == "__main__":
    sys.exit(main())
