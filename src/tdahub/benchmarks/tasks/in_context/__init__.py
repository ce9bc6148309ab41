"""Datamodeling of the examples in a prompt."""
