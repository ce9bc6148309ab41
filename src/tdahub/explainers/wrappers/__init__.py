"""Other libraries' attribution methods. Each imports its library, an extra, when it is made."""

from tdahub.explainers.representer import RepresenterPoints
from tdahub.explainers.wrappers.captum_influence import (
    CaptumArnoldi,
    CaptumTracInCP,
    CaptumTracInCPFast,
)
from tdahub.explainers.wrappers.captum_similarity import CaptumSimilarity
from tdahub.explainers.wrappers.dattri import Dattri
from tdahub.explainers.wrappers.kronfluence import Kronfluence
from tdahub.explainers.wrappers.trak import TRAK

__all__ = [
    "TRAK",
    "CaptumArnoldi",
    "CaptumSimilarity",
    "CaptumTracInCP",
    "CaptumTracInCPFast",
    "Dattri",
    "Kronfluence",
    "RepresenterPoints",
]
