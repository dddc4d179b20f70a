# `settings` is bayesnas/search/settings.py, and the presets are in conf/search.
defaults:
  - settings
  - common
  - dataset: cifar10
  - space: darts
  - preset: default
  - _self_
