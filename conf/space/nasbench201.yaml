# @package _global_
space:
  name: nasbench201
epochs: 1
dataset:
  size: 16
