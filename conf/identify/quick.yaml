# Fewer restarts, for a first look.
equations:
  restarts: 12
  rounds: 1
dynamics:
  restarts: 1
