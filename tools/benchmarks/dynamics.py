"""Free-run error on three public benchmarks, with the source's splits, over five seeds.

    python -m tools.benchmarks.dynamics [tanks] [drives] [dryer]

The files lie in $BAYESNAS_DATA/sysid. The settings were chosen on the estimation records alone.
"""

import os
import statistics
import sys
import time
from pathlib import Path

from bayesnas.identify import identify_dynamics, read_table
from tools.benchmarks.table import report

SEEDS = range(5)
# The file, the keywords, and for each test output the source's mean error and our limit.
CASES = {
    "tanks": (
        "dataBenchmark.csv",
        {"inputs": ["uEst"], "outputs": ["yEst"], "test_inputs": ["uVal"], "test_outputs": ["yVal"]}
        | {"validation": 0.05, "restarts": 1},
        {"yVal": (0.428, 0.35)},
    ),
    "drives": (
        "DATAUNIF.csv",
        {"inputs": ["u11", "u12"], "outputs": ["z11", "z12"], "records": 2, "test": 0.4}
        | {"validation": 0.1, "restarts": 1, "lags": 20},
        {"z11": (0.155, 0.155), "z12": (0.126, 0.126)},
    ),
    "dryer": (
        "dry.mat",
        {"inputs": ["ue"], "outputs": ["ye"], "test_inputs": ["uv"], "test_outputs": ["yv"]}
        | {"validation": 0.1, "restarts": 1, "drift": True, "temperature": 0.4},
        {"yv": (0.074, 0.074)},
    ),
}


def table_of(folder, name):
    file, keywords, _ = CASES[name]
    columns = [c for key, names in keywords.items() if key.endswith("puts") for c in names]
    return {column: read_table(folder / file, [column])[column] for column in columns}


def run(device="cpu", names=tuple(CASES)):
    """The networks are tiny, so they stay on the CPU."""
    folder = Path(os.environ.get("BAYESNAS_DATA", "."), "sysid")
    for name in names:
        file, keywords, targets = CASES[name]
        if not (folder / file).exists():
            yield {"benchmark": name, "skipped": f"there is no {folder / file}"}
            continue
        table, start = table_of(folder, name), time.process_time()
        results = [identify_dynamics(table, seed=seed, **keywords) for seed in SEEDS]
        seconds = (time.process_time() - start) / len(results)
        for output, (source, limit) in targets.items():
            errors = [result.tests[output].rmse for result in results]
            yield {
                "benchmark": f"{name} {output}",
                "RMSE": statistics.mean(errors),
                "deviation": statistics.stdev(errors),
                "seeds": " ".join(f"{error:.4f}" for error in errors),
                "source": source,
                "limit": limit,
                "in 95% band": statistics.mean(r.tests[output].coverage for r in results),
                "CPU seconds": seconds,
                "ok": statistics.mean(errors) <= limit,
            }


if __name__ == "__main__":
    sys.exit(not report("dynamics", run(names=sys.argv[1:] or CASES), as_json=False))
