"""Who runs the jobs: local processes, or a Ray cluster."""
