# The defaults under which runs were made before config.yaml recorded what was typed. They tell
# which of those runs a command without out= belongs to, so they must never change.
# A block applies to its command, with that choice, or to a run that lacks the key after "-".
# Later blocks win. A key that is not listed was null or an empty list.
compress: {
  dataset.validation: 0.05, dataset.augment: true, batch_size: 128, epochs: 10, lr: 0.02,
  momentum: 0.9, weight_decay: 0.0005, clip: 5.0, loss: cross_entropy, seed: 0,
  curvature: factored, curvature_samples: 512, cycles: 10, warmup: 0.0, gate_lr: 0.0,
  latency_batch: 8, pull: 0.3, noise_variance: 0.01, finetune: 0.7, whiten: true, distil: 0.9,
  softening: 4.0, noise: 0.0, multiple: 8, dense.lr: 0.05, dense.noise: 0.0,
  model.pretrained: true, model.quick_samples: 2000, model.published.conv: [shape, filter],
  model.published.linear: [row, column], onnx: false}
compress -whiten: {cycles: 20, finetune: 0.5}
compress model=lenet300: {model.quick_samples: 60000, multiple: 1}
compress model=lenet5: {
  model.quick_samples: 60000, model.published.conv: [filter, channel], multiple: 1}
compress model=resnet18: &cifar {epochs: 100, lr: 0.05, dense.lr: 0.1}
compress model=resnet20: *cifar
compress model=resnet56: *cifar
compress model=resnet33: {
  model.quick_samples: 256, model.published.conv: [channel], model.published.threshold: 0.001,
  epochs: 50, batch_size: 64}
compress model=timm: &library {
  model.quick_samples: 256, batch_size: 64, lr: 0.01, weight_decay: 0.0001, dense.lr: 0.01}
compress model=torchvision: *library
compress preset=paper: {
  lambda: 0.001, curvature: diagonal, weight_decay: 0.01, distil: 0, epochs: 20, cycles: 10,
  prior.conv: "${model.published.conv}", prior.linear: "${model.published.linear}",
  prior.threshold: "${model.published.threshold}"}
compress preset=quick: {
  epochs: 1, cycles: 5, curvature_samples: 128, batch_size: 32, dense.epochs: 1,
  dataset.limit: "${model.quick_samples}", dataset.validation: 0.005}

search: {
  dataset.validation: 0.0, dataset.size: 32, dataset.augment: true, batch_size: 64, epochs: 2,
  lr: 0.1, momentum: 0.9, weight_decay: 0.0003, clip: 5.0, loss: cross_entropy, seed: 0,
  curvature: factored, curvature_samples: 512, cycles: 10, warmup: 0.3, gate_lr: 0.1,
  latency_batch: 8, pull: 0.3, noise_variance: 0.01, space.channels: 16}
search space=nasbench201: {epochs: 1, lr: 0.03, dataset.size: 16}
search -cuda_graphs: {lr: 0.1}
search preset=paper: {
  lambda: 0.01, curvature: diagonal, weight_decay: 0.01, lr: 0.1, gate_lr: "${lr}",
  batch_size: 18, epochs: 10, cycles: "${epochs}", warmup: 0}
search preset=quick: {
  epochs: 1, cycles: 6, curvature_samples: 256, dataset.limit: 16000, dataset.size: 16,
  space.cells: 3}

train: {
  dataset.validation: 0.05, dataset.augment: true, momentum: 0.9, clip: 5.0, loss: cross_entropy,
  seed: 0}
train preset=quick: {
  epochs: 2, lr: 0.1, batch_size: 64, drop_path: 0, auxiliary: 0, cutout: 0, dataset.limit: 6000,
  network.cells: 3, network.channels: 16}

identify: {
  task: equations, dataset.validation: 0.2, seed: 0, equations.model: auto, equations.degree: 3,
  equations.operations: [sin, exp, log], equations.units: 2, equations.restarts: 24,
  equations.rounds: 3, equations.cycles: 20, equations.tolerance: 0.0001, equations.stencil: 3,
  dynamics.model: mlp, dynamics.activation: relu, dynamics.lags: 5, dynamics.horizon: 200,
  dynamics.restarts: 4, dynamics.cycles: 20, dynamics.temperature: 1.0, dynamics.drift: false,
  dynamics.saturation: true, dynamics.records: 1, dynamics.test: 0.25}
identify preset=quick: {equations.restarts: 12, equations.rounds: 1, dynamics.restarts: 1}
