"""TRAK (Park et al., 2023), with damping, and without its projection where that is not needed."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from tdahub._randomness import derive_seed
from tdahub.data.batches import Inputs
from tdahub.data.containers import Collate
from tdahub.explainers.base import Checkpoints, LoadCheckpoint
from tdahub.explainers.gradient_explainer import TEMPERATURES, GradientExplainer
from tdahub.gradients.blocks import Blocks
from tdahub.gradients.budget import count, positive
from tdahub.gradients.closed_forms import LogProb
from tdahub.gradients.curvature.ridge import Ridge, add_outer_products, kernel
from tdahub.gradients.network import Layers
from tdahub.gradients.sketch import Sketch
from tdahub.gradients.training_set import TrainingGradients
from tdahub.objectives.own import PerExample
from tdahub.objectives.resolving import ObjectiveLike
from tdahub.training.checkpoint_files import checkpoint_paths

_PROJ_DIM = 2048
_Project = Callable[[Blocks], Tensor]


class KernelTRAK(GradientExplainer):
    """``φ(query)ᵀ (ΦᵀΦ + λI)⁻¹ φ(example) (1 − p)``, where ``φ`` is the margin's gradient.

    Over several models, the product and ``1 − p`` are each averaged, as in TRAK. For generation,
    ``φ`` is the gradient of the answer's log-probability, and ``1 − p`` is left out. For
    other losses, ``φ`` is the gradient of the outputs along the unit vector in which the loss
    falls, and the slope of that fall takes the place of ``1 − p``.

    Parameters
    ----------
    damping : float
        ``λ``, as a multiple of the mean of the ``min(N, P)`` eigenvalues of ``ΦᵀΦ``.
    temperature : float
        Divides the logits in every probability. Above 1, well-fitted examples count for more.
    proj_dim : int, optional
        Project the gradients to this size. By default they are exact where that fits in
        `memory_gb`, and else projected to 2,048.
    ensemble : list of paths, optional
        Checkpoints of independently trained models, to average over in place of `model`.
    average_checkpoints : bool
        With no ensemble, average over the `checkpoints`, if any, in place of `model`.
    seed : int
        Of the projections.
    objective, loss_fn, measurement, layers, batch_size, memory_gb, collate_fn
        As for `GradDot`.
    """

    grid: ClassVar = {"damping": (0.03, 1.0, 30.0), "temperature": TEMPERATURES}

    def __init__(
        self,
        model: nn.Module,
        train_dataset: Any,
        checkpoints: Checkpoints = None,
        checkpoints_load_func: LoadCheckpoint | None = None,
        *,
        damping: float = 1.0,
        temperature: float = 1.0,
        proj_dim: int | None = None,
        ensemble: Checkpoints = None,
        average_checkpoints: bool = True,
        seed: int = 0,
        objective: ObjectiveLike | None = None,
        loss_fn: PerExample | None = None,
        measurement: str = "margin",
        layers: Layers = None,
        batch_size: int | None = None,
        memory_gb: float = 1.0,
        collate_fn: Collate | None = None,
    ) -> None:
        super().__init__(
            model,
            train_dataset,
            checkpoints,
            checkpoints_load_func,
            temperature=temperature,
            objective=objective,
            loss_fn=loss_fn,
            measurement=measurement,
            layers=layers,
            batch_size=batch_size,
            memory_gb=memory_gb,
            collate_fn=collate_fn,
        )
        self._damping, self._seed = positive("damping", damping), seed
        history = self.checkpoints if average_checkpoints else []
        self._members: list[Any] = checkpoint_paths(ensemble) or history or [None]
        engine, n = self._engine, len(self.train_dataset)

        def in_features(size: int) -> int:
            return size * (n + size) * engine.itemsize

        in_kernel = n * (n * engine.itemsize + engine.row_bytes)
        exact = min(in_kernel, in_features(engine.n_parameters))
        if proj_dim is None and self._fits(exact):
            self._size = None if exact == in_kernel else engine.n_parameters
        else:
            wanted = _PROJ_DIM if proj_dim is None else count("proj_dim", proj_dim)
            self._size = min(wanted, engine.n_parameters)
        held = in_kernel if self._size is None else in_features(self._size)
        what = f"{n:,} gradients projected to {self._size}"
        self._reserve(held, 4 * (self._size or n), what, "lower proj_dim", keep_gradients=False)
        self._keep = self._fits(held * len(self._members))
        self._held *= len(self._members) if self._keep else 1
        if len(self._members) > 1:
            self._expect_several_passes()
        self._kept: dict[int, _Exact | _Projected] = {}

    def _trained_model(self) -> nn.Module:
        return self.model  # average_checkpoints says whether the checkpoints replace it

    def _scores(self, test_data: Inputs, targets: Tensor) -> Tensor:
        scores = self._new_scores(test_data, targets)

        def add(fit: _Exact | _Projected) -> None:
            for rows, gradients, weights in self._queries(test_data, targets):
                for columns, products in fit.products(gradients):
                    scores[rows, columns].add_(products.mul_(weights[:, None]).cpu())

        return scores.mul_(self._average(add))

    def _diagonal(self) -> Tensor:
        scores = torch.zeros(len(self.train_dataset), dtype=self._engine.network.dtype)
        derivatives = self._derivatives

        def add(fit: _Exact | _Projected) -> None:
            if isinstance(derivatives, LogProb):
                scores.add_((fit.leverages() * derivatives.weights(fit.slopes)).cpu())
                return
            for rows in self._training.spans:
                scores[rows] += self._as_queries(rows, partial(fit.products_with, rows)).cpu()

        return scores.mul_(self._average(add))

    def _average(self, add: Callable[[Any], object]) -> Tensor:
        """Call `add` on each model's fit, and return what turns the sums into scores, ``[N]``."""
        slopes = []
        for index, member in enumerate(self._members):
            if member is not None:
                self._load(member)
            fit = self._kept.get(index) or self._fit(index)
            if self._keep:
                self._kept[index] = fit
            add(fit)
            slopes.append(fit.slopes)
            del fit  # before the next is made: the budget may hold only one
        return torch.stack(slopes).mean(0).cpu() / len(slopes)

    def _fit(self, index: int) -> "_Exact | _Projected":
        engine, n = self._engine, len(self.train_dataset)
        rank = min(n, engine.n_parameters)
        if self._size is None:
            return _Exact(self._training, self._damping, rank)
        project: _Project = Blocks.flat
        if self._size < engine.n_parameters:
            seed = derive_seed(self._seed, "member", index)
            project = Sketch(engine.shapes, self._size, seed, engine.network.device)
        return _Projected(self._training, project, self._damping, rank)


class _Exact:
    """One model's regression, through the N×N kernel."""

    def __init__(self, training: TrainingGradients, damping: float, rank: int) -> None:
        _, self._chunks, slopes = zip(*training, strict=True)
        self.slopes = torch.cat(slopes)
        self._ridge = Ridge(kernel(self._chunks), damping, rank)

    def products(self, queries: Blocks) -> Iterator[tuple[slice, Tensor]]:
        yield slice(None), self._ridge.solve(torch.cat([queries.dot(c) for c in self._chunks], 1))

    def products_with(self, rows: slice, queries: Blocks) -> Tensor:
        return next(self.products(queries))[1][:, rows]

    def leverages(self) -> Tensor:
        return self._ridge.leverages()


class _Projected:
    """One model's regression, on features ``[N, D]``."""

    def __init__(
        self, training: TrainingGradients, project: _Project, damping: float, rank: int
    ) -> None:
        self._project = project
        rows, features, slopes = zip(*((r, project(g), m) for r, g, m in training), strict=True)
        self._chunks = list(zip(rows, features, strict=True))
        self.slopes = torch.cat(slopes)
        matrix = features[0].new_zeros(features[0].shape[1], features[0].shape[1])
        for chunk in features:
            add_outer_products(matrix, chunk)
        self._ridge = Ridge(matrix, damping, rank)

    def products(self, queries: Blocks) -> Iterator[tuple[slice, Tensor]]:
        solved = self._ridge.solve(self._project(queries))
        return ((rows, solved @ features.T) for rows, features in self._chunks)

    def products_with(self, rows: slice, queries: Blocks) -> Tensor:
        features = next(chunk for span, chunk in self._chunks if span == rows)
        return self._ridge.solve(self._project(queries)) @ features.T

    def leverages(self) -> Tensor:
        return torch.cat([self._ridge.whiten(chunk).square_().sum(1) for _, chunk in self._chunks])
