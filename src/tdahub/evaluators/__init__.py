"""Models as callables ``(input, expected_outputs) -> float``: local, or behind an API."""

from tdahub.evaluators.api import api_to_generative_model
from tdahub.evaluators.api_config import ApiConfig
from tdahub.evaluators.base import ModelEvaluator, mean_by_group, mean_score, score_all, worst_cases
from tdahub.evaluators.classifier import ClassifierEvaluator
from tdahub.evaluators.generative import GenerativeEvaluator

__all__ = [
    "ApiConfig",
    "ClassifierEvaluator",
    "GenerativeEvaluator",
    "ModelEvaluator",
    "api_to_generative_model",
    "mean_by_group",
    "mean_score",
    "score_all",
    "worst_cases",
]
