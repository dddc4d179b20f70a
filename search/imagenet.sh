#!/usr/bin/env bash
# The CIFAR-10 cell in the 14-cell mobile network, on the ImageNet folder in $1. It needs GPUs.
set -euo pipefail
python -m bayesnas.train arch=search/cifar10-darts/architecture.json dataset=imagenet \
  dataset.path="$1" out=runs/imagenet
