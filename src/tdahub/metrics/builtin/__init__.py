"""The metrics that ship with tdahub."""
