"""What a model is trained on, and what is measured on it."""

# Importing an objective registers it.
from tdahub.objectives import (  # noqa: F401
    binary,
    classification,
    diffusion,
    generation,
    regression,
    tagging,
)
from tdahub.objectives.base import Objective, register_objective

__all__ = ["Objective", "register_objective"]
