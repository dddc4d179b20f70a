command: compress
dataset:
  name: digits
  path: null
  layout: null
  test: null
  validation: 0.05
  limit: 256
  size: null
  augment: true
  flip: null
  memory: 2.0
  download: true
batch_size: 16
data_root: null
out: residual-dense
epochs: 2
lr: 0.02
momentum: 0.9
weight_decay: 0.0005
clip: 5.0
loss: cross_entropy
seed: 0
device: auto
devices: 1
precision: auto
budget:
  params: null
  macs: 0.4
  latency: null
lambda: null
curvature: factored
curvature_samples: 64
cycles: 4
warmup: 0.0
gate_lr: 0.0
latency_batch: 8
pull: 0.3
noise_variance: 0.01
finetune: 0.5
whiten: true
distil: 0.9
softening: 4.0
noise: 0.0
multiple: 1
sizes: []
prior:
  conv: null
  linear: null
  threshold: null
dense:
  epochs: 2
  lr: 0.05
  noise: 0.0
cutout: null
calibration: 0
model:
  kind: own
  name: tests.stored.models:Residual
  weights: null
  pretrained: true
  arguments: null
  mean: null
  std: null
  quick_samples: 2000
  published:
    conv:
    - shape
    - filter
    linear:
    - row
    - column
    threshold: null
onnx: false
