#!/usr/bin/env bash
# ResNet-33 on the PhysioNet 2017 records at 1% of its parameters, on a schedule for one CPU core.
# The bound on MACs only keeps the training short.
set -euo pipefail
[ -f runs/resnet33.safetensors ] || python compress/dense.py resnet33 runs/resnet33.safetensors
for seed in ${SEEDS:-0 1 2}; do
  python -m bayesnas.compress model=resnet33 model.weights=runs/resnet33.safetensors \
    'model.arguments={dropout: 0}' budget.params=0.01 budget.macs=0.015 batch_size=32 epochs=8 \
    finetune=0.95 cycles=8 curvature_samples=128 lr=0.03 distil=0 precision=bf16-mixed \
    safeguards=false calibration=0 seed=$seed out=runs/resnet33-$seed "$@"
done
