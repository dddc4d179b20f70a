# `settings` is bayesnas/compress/command_settings.py, and the presets are in conf/compress.
# A model's file names its usual data set, which dataset= replaces.
defaults:
  - settings
  - common
  - model: resnet18
  - dataset: null
  - preset: default
  - _self_
