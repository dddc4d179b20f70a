#!/usr/bin/env bash
# LeNet-5 on MNIST at 78,000 MACs, without augmentation.
set -euo pipefail
for seed in 0 1 2; do
  python -m bayesnas.compress model=lenet5 budget.macs=78000 dense.epochs=8 epochs=24 \
    finetune=0.75 seed=$seed out=runs/lenet5-$seed "$@"
done
