command: search
dataset:
  name: digits
  path: null
  layout: null
  test: null
  validation: 0.0
  limit: 96
  size: 32
  augment: true
  flip: null
  memory: 2.0
  download: true
batch_size: 16
data_root: null
out: search-stopped
epochs: 2
lr: 0.1
momentum: 0.9
weight_decay: 0.0003
clip: 5.0
loss: cross_entropy
seed: 0
device: auto
devices: 1
precision: auto
budget:
  params: 0.9
  macs: null
  latency: null
lambda: null
curvature: factored
curvature_samples: 64
cycles: 3
warmup: 0.0
gate_lr: 0.1
latency_batch: 8
pull: 0.3
noise_variance: 0.01
network:
  cells: 3
  channels: 4
weightless: null
fan_in: null
finetune: null
space:
  name: darts
  cells: 3
  channels: 4
  nodes: 1
  operations:
  - dil_conv_3x3
  - skip_connect
