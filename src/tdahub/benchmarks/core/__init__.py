"""What every step shares: tasks and their registry, the loaded benchmark, and queries."""
