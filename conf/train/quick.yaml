# Under 3 minutes on 2 cores.
epochs: 2
lr: 0.1
batch_size: 64
drop_path: 0
auxiliary: 0
cutout: 0
calibration: 0
dataset:
  limit: 6000
network:
  cells: 3
  channels: 16
