"""What every wrapper needs: its library, a model that the library may change, and batches."""

import shutil
import tempfile
import warnings
import weakref
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.linalg import LinAlgError
from torch.utils.data import DataLoader

from tdahub._progress import notice
from tdahub._randomness import seeded
from tdahub.data.batches import Inputs, take
from tdahub.errors import ExplainerError, TdahubError
from tdahub.evaluators.in_context import refuse_in_context
from tdahub.explainers.base import Checkpoints, Explainer, LoadCheckpoint, reads_queries
from tdahub.gradients.budget import Budget
from tdahub.gradients.closed_forms import Softmax
from tdahub.gradients.derivatives import Derivatives
from tdahub.gradients.factory import derivatives_for
from tdahub.gradients.network import Network
from tdahub.gradients.plain_run import full_precision, plain_run
from tdahub.gradients.twin import Layers, agree, modules_of
from tdahub.objectives.own import PerExample
from tdahub.objectives.resolving import ObjectiveLike

Batch = tuple[Tensor, Tensor]
# Warnings about the libraries' own code, which a user can do nothing about.
_NOISE = "To copy construct|Input Tensor 0 did not already require|`torch.cuda.amp.GradScaler"


class LibraryExplainer(Explainer):
    """An explainer that hands its own copy of the model to another library."""

    query_block_size: int = 512
    _extra: ClassVar[str]
    # Examples that are attributed to each other at once, for the diagonal.
    _diagonal_block = 256

    def __init__(
        self,
        model: nn.Module,
        train_dataset: Any,
        checkpoints: Checkpoints,
        checkpoints_load_func: LoadCheckpoint | None,
        *,
        device: str | torch.device | None,
        objective: ObjectiveLike | None = None,
        loss_fn: PerExample | None = None,
        measurement: str = "margin",
        seed: int = 0,
        memory_gb: float = 1.0,
    ) -> None:
        super().__init__(model, train_dataset, checkpoints, checkpoints_load_func)
        refuse_in_context(model)
        self._name = type(self).__name__
        self._choice = objective, measurement, loss_fn
        self._seed = seed
        self._budget = Budget(self._name, memory_gb)
        if len(self.train_dataset):
            self._require_tensor(take(self._read_rows(), torch.tensor([0]))[0])
        self._network = Network(
            model, self._read_rows(), precision="float32", copied=model.parameters()
        )
        if device is not None:
            self._network.device = torch.device(device)
        self._device = self._network.device
        # The libraries reshape weights and activations with `view`.
        self._model = self._network.model.to(self._device, memory_format=torch.contiguous_format)  # type: ignore[call-overload]
        if self.checkpoints:
            # As in quanda, whose scripts may pass an untrained model beside its checkpoints.
            self._load(self._model, self.checkpoints[-1])
        self._rows = torch.arange(len(self.train_dataset))
        self._probe = self._take(self._rows[:4])

    @cached_property
    def _derivatives(self) -> Derivatives:
        return derivatives_for(self._network, *self._choice)

    def _loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self._derivatives.objective.loss(outputs, targets)

    def _lowered(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return minus the measurement: the libraries score how far an example lowers a loss."""
        return -self._derivatives.objective.measured(
            outputs, targets, self._derivatives.measurement
        )

    def _require_cross_entropy(self, what: str, instead: str) -> None:
        if not isinstance(self._derivatives, Softmax):
            raise ExplainerError(
                f"{what} works only for the objective classification, without smoothing or class "
                f"weights. Use {instead}."
            )

    @abstractmethod
    def _attribute(self, queries: Batch, rows: Tensor) -> Tensor:
        """Return the attributions ``[B, len(rows)]`` to a run of training rows."""

    @reads_queries
    def explain(self, test_data: Inputs, targets: Tensor) -> Tensor:
        with self._calling():
            scores = self._attribute(self._prepared(test_data, targets), self._rows).detach().cpu()
        if not scores.isfinite().all():
            raise ExplainerError(
                f"{self._name} got NaN or infinity from its library. Where a curvature is "
                "inverted, raise its regularisation or damping, or name fewer layers."
            )
        return scores

    def self_influence(self, batch_size: int = 32) -> Tensor:
        # The libraries' own self-influence has the loss on both sides, not the measurement.
        size = min(self._diagonal_block, self.query_block_size)
        with self._calling():
            blocks = (self._attribute(self._take(rows), rows) for rows in self._rows.split(size))
            return torch.cat([block.detach().diagonal().clone() for block in blocks]).cpu()

    def _import(self, module: str) -> ModuleType:
        try:
            return import_module(module)
        except ImportError as error:
            raise ExplainerError(
                f"{self._name} needs the {self._extra} extra ({error}). "
                f"Install it: pip install 'tdahub[{self._extra}]'"
            ) from error

    @contextmanager
    def _calling(self) -> Iterator[None]:
        """Run library code, which may seed or draw from the global generators, or refuse."""
        try:
            with (
                seeded(self._seed, self._device),
                torch.inference_mode(False),
                torch.enable_grad(),
                full_precision(),
                plain_run(),
                warnings.catch_warnings(),
            ):
                warnings.filterwarnings("ignore", _NOISE)
                yield
        except Exception as error:
            if isinstance(error, TdahubError) or not _is_refusal(error):
                raise
            raise ExplainerError(
                f"{self._name} does not work on this model with these arguments. "
                f"The library says: {type(error).__name__}: {error}"
            ) from error

    def _require_tensor(self, inputs: Inputs) -> None:
        if not isinstance(inputs, Tensor):
            raise ExplainerError(
                f"{self._name} takes inputs that are one tensor, not a {type(inputs).__name__}. "
                "The explainers in tdahub.explainers take dicts too, and so text."
            )

    def _prepared(self, inputs: Inputs, labels: Tensor) -> Batch:
        self._require_tensor(inputs)
        prepared: Any = self._network.prepare(inputs)
        return prepared, self._derivatives.targets(inputs, labels).clone()

    def _take(self, rows: Tensor) -> Batch:
        return self._prepared(*take(self._read_rows(), rows))

    def _loader(self, rows: Tensor, size: int, source: Batch | None = None) -> DataLoader:
        """Return batches of `rows` of the training set, or of `source`, each read in one go."""

        def collate(chosen: list[int]) -> list[Tensor]:
            index = torch.tensor(chosen)
            return list(self._take(index)) if source is None else [part[index] for part in source]

        return DataLoader(rows.tolist(), size, collate_fn=collate)  # type: ignore[arg-type]

    def _query_loader(self, queries: Batch, size: int) -> DataLoader:
        return self._loader(torch.arange(len(queries[1])), size, queries)

    def _keep_only(self, layers: Layers) -> None:
        """Freeze what is outside `layers`, which also spares its part of each backward pass."""
        if layers is not None:
            kept = {
                id(p) for module in modules_of(self._model, layers) for p in module.parameters()
            }
            for parameter in self._model.parameters():
                parameter.requires_grad_(parameter.requires_grad and id(parameter) in kept)
        if not self._trainable():
            raise ExplainerError(f"{self._name} found no trainable parameter. Choose other layers.")

    def _keep_supported(self, kinds: tuple[type[nn.Module], ...]) -> list[str]:
        """Freeze, saying so, all but the modules of `kinds`, and return their names."""
        names = [
            name
            for name, module in self._model.named_modules()
            if type(module) in kinds and any(p.requires_grad for p in module.parameters())
        ]
        supported = " and ".join(kind.__name__ for kind in kinds)
        if not names:
            raise ExplainerError(f"{self._name} needs a trainable layer among {supported}.")
        before = self._trainable()
        self._keep_only(names)
        if dropped := sorted(before.keys() - self._trainable().keys()):
            notice(f"{self._name} handles {supported} only, and leaves out: {', '.join(dropped)}")
        return names

    def _trainable(self) -> dict[str, nn.Parameter]:
        return {name: p for name, p in self._model.named_parameters() if p.requires_grad}

    def _gradient_size(self) -> int:
        return sum(parameter.numel() for parameter in self._trainable().values())

    def _gradients_that_fit(self, limit: int, copies: int = 4) -> int:
        """Return how many examples' gradients, each held `copies` times, fit in the budget."""
        each = copies * self._gradient_size() * self._network.dtype.itemsize
        return max(1, min(limit, self._budget.bytes // each))

    def _probe_gradients(
        self, function: PerExample | None = None, forward: Callable[[Tensor], Tensor] | None = None
    ) -> Tensor:
        """Return ``[4, P]``: plain autograd's gradients of a few examples.

        They are of `function`, or else of the objective's default measurement.
        """
        parameters, rows = list(self._trainable().values()), []
        inputs, labels = self._probe
        function = function or self._derivatives.objective.measure
        for value in function((forward or self._model)(inputs.clone()), labels):
            parts = torch.autograd.grad(
                value, parameters, retain_graph=True, materialize_grads=True
            )
            rows.append(torch.cat([part.flatten() for part in parts]))
        return torch.stack(rows)

    def _require_functional(self) -> None:
        """Refuse a model in which `functional_call` does not reach every use of a parameter."""
        doubled = {name: 2 * p - p.detach() for name, p in self._trainable().items()}
        forward = partial(torch.func.functional_call, self._model, doubled)
        swapped = self._probe_gradients(forward=forward)
        if not agree(swapped, 2 * self._probe_gradients()):
            raise ExplainerError(
                f"{self._name} swaps parameters by name, and this model also holds one somewhere "
                "else, such as in a list. Use an explainer from tdahub.explainers."
            )

    def _load(self, model: nn.Module, checkpoint: Any) -> float:
        """Load a checkpoint and return its learning rate. None leaves the model as it is."""
        if checkpoint is None:
            return 1.0
        rate = self._read_checkpoint(model, checkpoint)
        model.to(self._device).eval()
        return rate

    def _scratch(self, cache_dir: str | Path | None) -> Path:
        """Return a new folder that lasts as long as this explainer.

        The libraries reuse whatever they find in theirs, whichever model it came from.
        """
        try:
            if cache_dir is not None:
                cache_dir = Path(cache_dir).expanduser().resolve()
                cache_dir.mkdir(parents=True, exist_ok=True)
            folder = tempfile.mkdtemp(prefix=f"{self._extra}-", dir=cache_dir)
        except (OSError, TypeError) as error:
            raise ExplainerError(
                f"{self._name} cannot write in its cache_dir ({error}). Choose another folder."
            ) from error
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        return Path(folder)


def _is_refusal(error: Exception) -> bool:
    """Return whether a library rejects its input. Lack of memory, a disk or a bug is a failure."""
    if isinstance(error, ValueError | AssertionError | NotImplementedError | LinAlgError):
        return True
    return type(error) is RuntimeError and "vmap" in str(error)
