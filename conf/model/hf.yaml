# @package _global_
model:
  kind: hf
  quick_samples: 256
batch_size: 32
dense:
  lr: 0.003
