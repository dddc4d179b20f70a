# @package _global_
# An image has thousands of labelled pixels, so few of them make a batch or an estimate.
dataset:
  name: masks
batch_size: 8
curvature_samples: 64
