#!/usr/bin/env bash
# Five seeds of each variant in the NAS-Bench-201 space, scored with the table of accuracies in $1.
set -euo pipefail
table=$1

variant() {
  local name=$1 module=$2
  shift 2
  for seed in 0 1 2 3 4; do
    python -m "$module" space=nasbench201 seed=$seed out="runs/nasbench201/$name-$seed" "$@" >&2
  done
  echo "== $name"
  python tools/score-cells "$table" "runs/nasbench201/$name"-?
}

variant default bayesnas.search
variant half bayesnas.search budget.params=765773  # half the network of 3x3 convolutions
variant longer bayesnas.search epochs=3
variant magnitude tools.benchmarks.magnitude_search
variant diagonal bayesnas.search curvature=diagonal
variant paper bayesnas.search preset=paper epochs=1 cycles=10  # the data and cycles of the others
variant unrationed bayesnas.search weightless=6
