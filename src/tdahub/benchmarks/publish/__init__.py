"""Bundles to the Hub."""
