"""Benchmarks that compare attributions with real retraining, or with real shorter prompts."""

from tdahub.benchmarks.tasks.in_context.task import InContextDatamodeling
from tdahub.benchmarks.tasks.lds.task import LinearDatamodeling

__all__ = ["InContextDatamodeling", "LinearDatamodeling"]
