# @package _global_
model:
  kind: lenet300
  quick_samples: 60000
dataset:
  name: mnist
multiple: 1
