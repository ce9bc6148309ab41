"""Other libraries' attribution methods, under tdahub's contract. Each needs its extra."""

from tdahub.explainers.representer import RepresenterPoints
from tdahub.explainers.wrappers.captum_arnoldi import CaptumArnoldi
from tdahub.explainers.wrappers.captum_similarity import CaptumSimilarity
from tdahub.explainers.wrappers.captum_tracin import CaptumTracInCP, CaptumTracInCPFast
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
