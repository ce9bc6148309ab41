"""Objectives by name."""

from collections.abc import Callable

from tdahub.config.registry import Factory, Registry

OBJECTIVES = Registry("objective")


def register_objective(name: str) -> Callable[[Factory], Factory]:
    """Register an `Objective` class for cards to name. It is called with ``objective.args``."""
    return OBJECTIVES.decorator(name)
