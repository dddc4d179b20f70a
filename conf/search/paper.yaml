# The published algorithm: a fixed lambda, and one epoch before each update.
lambda: 0.01
curvature: diagonal
noise_variance: 0.01
weight_decay: 0.01
lr: 0.1
gate_lr: ${lr}
batch_size: 18
epochs: 10
cycles: ${epochs}
warmup: 0
