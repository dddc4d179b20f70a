#!/usr/bin/env bash
# ResNet-18 on CIFAR-10 at 3% of its parameters, on a schedule for one CPU core. The bound on MACs
# and distil=0 only keep the training short: with a GPU, add budget.macs=null distil=0.9 epochs=200.
set -euo pipefail
[ -f runs/resnet18.safetensors ] || python compress/dense.py resnet18 runs/resnet18.safetensors
for seed in ${SEEDS:-0 1 2}; do
  python -m bayesnas.compress model=resnet18 model.weights=runs/resnet18.safetensors \
    budget.params=0.03 budget.macs=0.18 epochs=42 finetune=0.96 cycles=12 lr=0.08 distil=0 \
    safeguards=false cutout=0.25 precision=bf16-mixed calibration=0 seed=$seed out=runs/resnet18-$seed "$@"
done
