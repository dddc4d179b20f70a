# `settings` is bayesnas/predict/settings.py.
defaults:
  - settings
  - common
  - dataset: null
  - preset: default
  - _self_
