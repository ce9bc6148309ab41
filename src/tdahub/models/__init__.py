"""Registered architectures."""

# Importing an architecture registers it.
from tdahub.models import lenet, linear, mlp, pretrained, quanda_resnet9, resnet9  # noqa: F401
from tdahub.models.registry import register_model

__all__ = ["register_model"]
