"""LoGra (Choe et al., 2024)."""

from tdahub.explainers.indexed import IndexedExplainer


class LoGra(IndexedExplainer):
    """Influence within a projection of each layer, under that layer's empirical Fisher matrix.

    It takes `index`, `rank`, `damping`, `seed`, `workers`, `ray` and the `GradientOptions`. The
    projection is of random signs, where the paper also tries the layers' principal components.
    """

    set_damping = IndexedExplainer.set_damping
