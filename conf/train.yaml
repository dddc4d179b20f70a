# `settings` is bayesnas/train/settings.py, and the presets are in conf/train.
defaults:
  - settings
  - common
  - dataset: null
  - preset: default
  - _self_
