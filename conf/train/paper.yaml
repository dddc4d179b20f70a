# The published recipe, with SGD however short the run.
whiten: false
