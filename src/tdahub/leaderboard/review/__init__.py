"""Checking, scoring and ranking entries."""
