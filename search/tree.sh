#!/usr/bin/env bash
# Tree cells in a PyramidNet on CIFAR-10, at 3.4 M parameters. It needs a GPU.
set -euo pipefail
python -m bayesnas.search space=tree batch_size=32 out=runs/tree-search
python -m bayesnas.train arch=runs/tree-search out=runs/tree-train
