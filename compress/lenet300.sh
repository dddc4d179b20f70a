#!/usr/bin/env bash
# LeNet-300-100 on MNIST at 9,500 MACs, without augmentation.
set -euo pipefail
for seed in 0 1 2; do
  python -m bayesnas.compress model=lenet300 budget.macs=9500 batch_size=256 weight_decay=4e-4 \
    dense.epochs=20 dense.lr=0.1 dense.noise=0.5 epochs=150 finetune=0.6 cycles=20 lr=0.05 \
    distil=0.5 softening=2 noise=0.2 dataset.validation=0 safeguards=false \
    seed=$seed out=runs/lenet300-$seed "$@"
done
