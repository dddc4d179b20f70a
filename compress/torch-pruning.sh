#!/usr/bin/env bash
# Against Torch-Pruning. LeNet-5 starts from the dense weights that lenet5.sh leaves. With a GPU,
# there is also: python -m tools.benchmarks.compress resnet18 --device cuda
set -uo pipefail  # a case that we lose exits with 1, and the other still runs
python -m tools.benchmarks.compress lenet5 --weights 'runs/lenet5-{seed}/dense.safetensors' "$@"
python -m tools.benchmarks.compress resnet20 "$@"
