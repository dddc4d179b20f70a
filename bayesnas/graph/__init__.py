"""Record what a model does on a batch, as a graph of ATen operators, and measure its size."""
