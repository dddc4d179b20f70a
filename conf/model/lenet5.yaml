# @package _global_
model:
  kind: lenet5
  quick_samples: 60000
  published:
    conv: [filter, channel]
dataset:
  name: mnist
multiple: 1
