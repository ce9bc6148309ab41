"""Per-example gradients, kept as the factors that backpropagation gives rather than as N×P."""
