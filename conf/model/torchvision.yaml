# @package _global_
model:
  kind: torchvision
  quick_samples: 256
dataset:
  name: imagenet
batch_size: 64
lr: 0.01
weight_decay: 0.0001
dense:
  lr: 0.01
