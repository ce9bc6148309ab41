"""Whether a benchmark can be won without attributing."""
