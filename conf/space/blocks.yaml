# @package _global_
# The Python functions read these too, and `train` takes its recipe for blocks from them.
space:
  name: blocks
dataset:
  size: null
  validation: 0.05
batch_size: 128
lr: 0.12
momentum: 0.85
weight_decay: 0.0005
smoothing: 0.1
cutout: 0.0
baseline: true
cycles: 6
warmup: 0.2
finetune: 0.6
pull: 1.0
