# @package _global_
model:
  kind: resnet56
dataset:
  name: cifar10
epochs: 100
lr: 0.05
dense:
  lr: 0.1
