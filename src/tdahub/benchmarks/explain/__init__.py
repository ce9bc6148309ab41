"""From a loaded benchmark and a method to attributions, by way of the cache."""
