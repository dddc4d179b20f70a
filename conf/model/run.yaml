# @package _global_
model:
  kind: run
