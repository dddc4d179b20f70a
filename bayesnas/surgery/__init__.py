"""Find what can be cut out of a model, cut it, and repair what is left."""
