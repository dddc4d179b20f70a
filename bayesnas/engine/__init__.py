"""The one training loop and the one cycle of training, measuring, updating and pruning."""
