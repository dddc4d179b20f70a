# The published algorithm: priors on the weights, a fixed lambda, one epoch before each update.
lambda: 0.001
curvature: diagonal
noise_variance: 0.01
weight_decay: 0.01
distil: 0
epochs: 20
cycles: 10
prior:
  conv: ${model.published.conv}
  linear: ${model.published.linear}
  threshold: ${model.published.threshold}
