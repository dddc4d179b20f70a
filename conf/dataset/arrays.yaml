name: arrays
