#!/usr/bin/env bash
# Against Torch-Pruning. LeNet-5 starts from the dense weights that lenet5.sh leaves. The ResNets
# are not yet measured, and ResNet-18 needs a GPU.
set -uo pipefail  # a case that we lose exits with 1, and the others still run
python -m tools.benchmarks.compress lenet5 --weights 'runs/lenet5-{seed}/dense.safetensors'
python -m tools.benchmarks.compress resnet20
python -m tools.benchmarks.compress resnet18 --device cuda
