"""Fact tracing: three tasks on the same invented facts."""
