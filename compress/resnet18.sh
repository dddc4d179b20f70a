#!/usr/bin/env bash
# ResNet-18 on CIFAR-10 at 3% of its parameters. It needs a GPU, and is not yet measured.
set -euo pipefail
for seed in 0 1 2; do
  python -m bayesnas.compress model=resnet18 budget.params=0.03 dense.epochs=200 epochs=200 \
    cycles=40 seed=$seed out=runs/resnet18-$seed "$@"
done
