#!/usr/bin/env bash
# Against Torch-Pruning, in equal CPU time. With a GPU, there is also:
# python -m tools.benchmarks.compress resnet18 --device cuda
set -uo pipefail  # a case with a missed goal exits with 1, and the other still runs
export OMP_NUM_THREADS=1  # so that CPU time is the wall time of an idle machine
for case in lenet5 resnet20; do
  python -m tools.benchmarks.compress $case --weights runs/torch-pruning "$@"
done
