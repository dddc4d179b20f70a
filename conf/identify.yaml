# `settings` is bayesnas/identify/settings.py, and the presets are in conf/identify.
defaults:
  - settings
  - common
  - preset: default
  - _self_
