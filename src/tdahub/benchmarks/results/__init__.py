"""Results and comparisons, and how they are stored and shown."""
