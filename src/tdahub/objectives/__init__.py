"""What a model is trained on, and what is measured on it."""

# Importing an objective registers it.
from tdahub.objectives import binary, classification, generation, regression  # noqa: F401
from tdahub.objectives.base import Objective
from tdahub.objectives.registry import register_objective

__all__ = ["Objective", "register_objective"]
