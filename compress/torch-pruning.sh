#!/usr/bin/env bash
# Against Torch-Pruning. LeNet-5 starts from the dense weights that lenet5.sh leaves. ResNet-18 on
# CIFAR-10 needs a GPU, and is not yet measured.
set -euo pipefail
python -m tools.benchmarks.compress lenet5 --weights 'runs/lenet5-{seed}/dense.safetensors'
python -m tools.benchmarks.compress resnet18 --device cuda
