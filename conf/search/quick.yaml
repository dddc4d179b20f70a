# Under 3 minutes on 2 cores.
epochs: 1
cycles: 6
curvature_samples: 256
dataset:
  limit: 16000
  size: 16
space:
  cells: 3
