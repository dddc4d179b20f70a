# @package _global_
space:
  name: nasbench201
epochs: 1
lr: 0.03
dataset:
  size: 16
