# The run folder is ours to make, so Hydra writes no folder or log of its own.
defaults:
  - override hydra/hydra_logging: none
  - override hydra/job_logging: none
  - _self_

hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: runs/sweeps/${now:%Y-%m-%d-%H%M%S}
    subdir: .
