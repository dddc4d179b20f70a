# @package _global_
model:
  kind: resnet33
  quick_samples: 256
  published:
    conv: [channel]
    threshold: 0.001
dataset:
  name: ecg
epochs: 50
batch_size: 64
