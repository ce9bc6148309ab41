"""Attribution methods. Those of other libraries are in `tdahub.explainers.wrappers`."""

from typing import TYPE_CHECKING

from tdahub._lazy import lazy_exports

if TYPE_CHECKING:
    from tdahub.explainers.astra import ASTRA as ASTRA
    from tdahub.explainers.base import Explainer as Explainer
    from tdahub.explainers.baselines import Random as Random
    from tdahub.explainers.baselines import SameLabel as SameLabel
    from tdahub.explainers.bm25 import BM25 as BM25
    from tdahub.explainers.data_inf import DataInf as DataInf
    from tdahub.explainers.ekfac import EKFAC as EKFAC
    from tdahub.explainers.embedding import Embedding as Embedding
    from tdahub.explainers.grad_dot import GradCos as GradCos
    from tdahub.explainers.grad_dot import GradDot as GradDot
    from tdahub.explainers.influence import Influence as Influence
    from tdahub.explainers.kernel_trak import KernelTRAK as KernelTRAK
    from tdahub.explainers.leave_one_out import LeaveOneOut as LeaveOneOut
    from tdahub.explainers.logra import LoGra as LoGra
    from tdahub.explainers.representer import RepresenterPoints as RepresenterPoints
    from tdahub.explainers.similarity import InputSimilarity as InputSimilarity
    from tdahub.explainers.similarity import Similarity as Similarity
    from tdahub.explainers.source import SOURCE as SOURCE
    from tdahub.explainers.tracin import TracIn as TracIn
    from tdahub.explainers.track_star import TrackStar as TrackStar
    from tdahub.explainers.unrolled import Unrolled as Unrolled
    from tdahub.gradients.batch import GradientBatch as GradientBatch
    from tdahub.gradients.options import GradientOptions as GradientOptions
    from tdahub.gradients.per_example import Gradients as Gradients

_EXPORTS = {
    "Explainer": ".base",
    "Random": ".baselines",
    "SameLabel": ".baselines",
    "InputSimilarity": ".similarity",
    "Similarity": ".similarity",
    "GradDot": ".grad_dot",
    "GradCos": ".grad_dot",
    "TracIn": ".tracin",
    "Influence": ".influence",
    "EKFAC": ".ekfac",
    "DataInf": ".data_inf",
    "Gradients": "..gradients.per_example",
    "GradientBatch": "..gradients.batch",
    "GradientOptions": "..gradients.options",
    "KernelTRAK": ".kernel_trak",
    "LoGra": ".logra",
    "TrackStar": ".track_star",
    "ASTRA": ".astra",
    "SOURCE": ".source",
    "Unrolled": ".unrolled",
    "RepresenterPoints": ".representer",
    "BM25": ".bm25",
    "Embedding": ".embedding",
    "LeaveOneOut": ".leave_one_out",
}
__all__ = list(_EXPORTS)
__getattr__ = lazy_exports(__name__, _EXPORTS)
