command: identify
task: equations
dataset:
  path: null
  name: lotka_volterra
  validation: 0.2
inputs:
- x
- y
outputs:
- dx
- dy
seed: 0
out: identify-equations
equations:
  model: auto
  degree: 3
  operations:
  - sin
  - exp
  - log
  units: 2
  restarts: 24
  rounds: 3
  cycles: 20
  tolerance: 0.0001
  space: null
  stencil: 3
dynamics:
  model: mlp
  hidden: null
  activation: relu
  lags: 5
  horizon: 200
  restarts: 4
  cycles: 20
  temperature: 1.0
  drift: false
  saturation: true
  records: 1
  test: 0.25
  test_inputs: []
  test_outputs: []
inputs_sha256: a9c86bc3790f9f11b8a2b7e65b83123d704de3458d2ee444a046ed6ed6f9a6ca
