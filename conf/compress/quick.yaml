# A trial on few samples.
epochs: 1
cycles: 5
curvature_samples: 128
batch_size: 32
dense:
  epochs: 1
dataset:
  limit: ${model.quick_samples}
  validation: 0.005
