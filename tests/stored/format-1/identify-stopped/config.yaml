command: identify
task: dynamics
dataset:
  path: plant.csv
  name: null
  validation: 0.5
inputs:
- u
outputs:
- y
seed: 0
out: identify-stopped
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
  hidden:
  - 2
  activation: relu
  lags: 2
  horizon: 20
  restarts: 1
  cycles: 4
  temperature: 1.0
  drift: false
  saturation: true
  records: 1
  test: 0.25
  test_inputs: []
  test_outputs: []
inputs_sha256: 3869888b65372135edc360b4a36fd46c6e04705448f280f8025d89c892c27253
