#!/usr/bin/env bash
# ResNet-33 on the PhysioNet 2017 records at 1% of its parameters. It needs a GPU, and is not yet
# measured.
set -euo pipefail
for seed in 0 1 2; do
  python -m bayesnas.compress model=resnet33 budget.params=0.01 dense.epochs=50 epochs=50 \
    cycles=40 seed=$seed out=runs/resnet33-$seed "$@"
done
