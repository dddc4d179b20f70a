# @package _global_
model:
  kind: own
