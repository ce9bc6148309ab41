"""Registered architectures."""

# Importing an architecture registers it.
from tdahub.models import architectures, denoisers, pretrained  # noqa: F401
from tdahub.models.registry import register_model

__all__ = ["register_model"]
