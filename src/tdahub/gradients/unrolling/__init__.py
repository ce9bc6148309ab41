"""The reverse pass through a training run."""
