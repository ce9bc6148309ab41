"""dattri's attributors, chosen by name."""

import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tdahub.errors import ExplainerError, suggest
from tdahub.explainers.base import Checkpoints, Explainer, LoadCheckpoint
from tdahub.explainers.wrappers.base import Batch, LibraryExplainer
from tdahub.gradients.twin import Layers
from tdahub.objectives.classification import margins
from tdahub.objectives.resolving import ObjectiveLike
from tdahub.training.checkpoint_files import checkpoint_paths

# dattri's regularisation defaults to 0, where a classifier's curvature is always singular.
_ATTRIBUTORS: dict[str, tuple[str, dict[str, Any]]] = {
    "grad_dot": ("TracInAttributor", {"normalized_grad": False}),
    "grad_cos": ("TracInAttributor", {"normalized_grad": True}),
    "tracin": ("TracInAttributor", {"normalized_grad": False}),
    "trak": ("TRAKAttributor", {}),
    "if_explicit": ("IFAttributorExplicit", {"regularization": 1e-3}),
    "if_cg": ("IFAttributorCG", {"regularization": 1e-3}),
    "if_arnoldi": ("IFAttributorArnoldi", {"regularization": 1e-3}),
    "if_lissa": ("IFAttributorLiSSA", {}),
    "if_datainf": ("IFAttributorDataInf", {"regularization": 0.1}),
    "if_ekfac": ("IFAttributorEKFAC", {"damping": 1e-3}),
    "rps": ("RPSAttributor", {}),
}
_SET_HERE = {"task", "device", "layer_name", "module_name", "correct_probability_func"}


class Dattri(LibraryExplainer):
    """One of dattri's attributors. Needs the ``dattri`` extra.

    Parameters
    ----------
    attributor : str
        ``grad_dot``, ``grad_cos``, ``tracin``, ``trak``, ``if_explicit``, ``if_cg``,
        ``if_arnoldi``, ``if_lissa``, ``if_datainf``, ``if_ekfac`` or ``rps``.
    layers : str or list of str, optional
        The modules whose parameters count. By default, all.
    ensemble : list of paths, optional
        Independent models for ``trak`` to average over. The other attributors do not use them.
    memory_gb : float
        Sizes the batches, and refuses a curvature that does not fit.
    **attributor_kwargs
        For the attributor's constructor, such as ``regularization`` or ``projector_kwargs``.
    """

    _extra = "dattri"

    def __init__(
        self,
        model: nn.Module,
        train_dataset: Any,
        checkpoints: Checkpoints = None,
        checkpoints_load_func: LoadCheckpoint | None = None,
        *,
        attributor: str = "trak",
        layers: Layers = None,
        ensemble: Sequence[str | Path] | None = None,
        objective: ObjectiveLike | None = None,
        measurement: str = "margin",
        seed: int = 0,
        device: str | torch.device | None = None,
        memory_gb: float = 8.0,
        **attributor_kwargs: Any,
    ) -> None:
        super().__init__(
            model,
            train_dataset,
            checkpoints,
            checkpoints_load_func,
            device=device,
            objective=objective,
            measurement=measurement,
            seed=seed,
            memory_gb=memory_gb,
        )
        if attributor not in _ATTRIBUTORS:
            raise ExplainerError(
                f"Dattri has no attributor {attributor!r}. {suggest(attributor, _ATTRIBUTORS)}"
            )
        if attributor in ("trak", "rps"):
            self._require_cross_entropy(f"Dattri's {attributor}", "another attributor")
        class_name, defaults = _ATTRIBUTORS[attributor]
        cls = getattr(self._import("dattri.algorithm"), class_name)
        known = inspect.signature(cls).parameters.keys() - _SET_HERE
        for key in attributor_kwargs.keys() - known:
            raise ExplainerError(
                f"Dattri's {attributor} has no argument {key!r}. {suggest(key, {*known, 'layers'})}"
            )
        self._kind = attributor
        self._keep_only(layers)
        self._size = self._gradients_that_fit(1024, copies=16)
        paths = {"tracin": self.checkpoints, "trak": checkpoint_paths(ensemble)}.get(attributor)
        self._paths: list[Any] = paths or [None]
        options = {**defaults, **attributor_kwargs, "device": str(self._device)}
        with self._calling():
            self._require_functional()
            if attributor == "rps":
                self._attributor = self._representer(cls, options)
            elif attributor.startswith("if_"):
                self._attributor = self._influence(cls, options)
            else:
                self._attributor = self._projected(cls, options)

    def _attribute(self, queries: Batch, rows: Tensor) -> Tensor:
        attributor, train = self._attributor, self._loader(rows, self._size)
        if not self._kind.startswith("if_"):
            test = self._query_loader(queries, self._size)
            if self._kind == "rps":
                return attributor.attribute(train, test).T
            with torch.no_grad():
                return attributor.attribute(*([test] if self._kind == "trak" else [train, test])).T
        # The steps of `attribute`, which would solve for the queries again at every training batch.
        with torch.no_grad():
            solved = torch.cat(
                [
                    attributor.transform_test_rep(0, attributor.generate_test_rep(0, _lift(batch)))
                    for batch in self._query_loader(queries, self._solved_at_once)
                ]
            )
            gradients = (attributor.generate_train_rep(0, _lift(batch)) for batch in train)
            return torch.cat(
                [solved @ attributor.transform_train_rep(0, g).T for g in gradients], 1
            )

    def self_influence(self, batch_size: int = 32) -> Tensor:
        # These two always score the whole training set.
        owner = Explainer if self._kind in ("trak", "rps") else LibraryExplainer
        return owner.self_influence(self, batch_size)

    def _task(self, loss: Callable[..., Tensor], target: Callable[..., Tensor]) -> Any:
        def load(model: nn.Module, path: Any) -> nn.Module:
            self._load(model, path)
            return model

        task = self._import("dattri.task").AttributionTask
        return task(loss, self._model, self._paths, target, load)

    def _mean(
        self, function: Callable[[Tensor, Tensor], Tensor], *, batched: bool
    ) -> Callable[..., Tensor]:
        """Return the mean of `function(logits, labels)` as dattri's function of the parameters."""

        def mean(parameters: dict[str, Tensor], data: Batch) -> Tensor:
            inputs, labels = data if batched else _lift(data)
            logits = torch.func.functional_call(self._model, parameters, (inputs,))
            return function(logits, labels.to(self._probe[1].dtype)).mean()

        return mean

    def _projected(self, cls: type, options: dict[str, Any]) -> Any:
        trak = self._kind == "trak"
        projector = {
            "proj_dim": 512,
            "proj_max_batch_size": 32,
            "proj_seed": self._seed,
            "proj_type": "normal" if trak or options.get("projector_kwargs") else "identity",
            "device": options["device"],
            **(options.pop("projector_kwargs", None) or {}),
        }
        if trak:
            rank = min(len(self._rows), self._gradient_size())
            if projector["proj_dim"] > rank and not options.get("regularization"):
                raise ExplainerError(
                    f"Dattri's trak cannot invert {projector['proj_dim']} dimensions of rank "
                    f"{rank} at most. Lower projector_kwargs['proj_dim'], or set regularization."
                )
            loss = self._mean(lambda z, y: -margins(z, y), batched=False)
            options["correct_probability_func"] = self._mean(
                lambda z, y: margins(z, y).sigmoid(), batched=False
            )
        else:
            loss = self._mean(self._derivatives.objective.mean_loss, batched=False)
            options.setdefault("weight_list", [self._load(self._model, p) for p in self._paths])
        attributor = cls(self._task(loss, self._mean(self._lowered, batched=False)), **options)
        # Given to the constructor, these would become the defaults of every other attributor.
        attributor.projector_kwargs = projector
        if trak:
            with torch.no_grad():
                attributor.cache(self._loader(self._rows, self._size))
        return attributor

    def _influence(self, cls: type, options: dict[str, Any]) -> Any:
        loss = self._mean(self._derivatives.objective.mean_loss, batched=True)
        if self._kind == "if_ekfac":
            options["module_name"] = self._keep_supported((nn.Linear,))
        if self._kind == "if_arnoldi":
            options["seed"] = self._seed
        self._solved_at_once = self._check_memory()
        # These solve against each batch's Hessian and add up the answers, which is right for one.
        whole = self._kind in ("if_explicit", "if_cg", "if_lissa")
        # EK-FAC fits its curvature on the target, so that is the loss until it has done so.
        attributor = cls(self._task(loss, loss), **options)
        with torch.set_grad_enabled(self._kind == "if_ekfac"):
            attributor.cache(self._loader(self._rows, len(self._rows) if whole else 64))
        if self._kind == "if_arnoldi":
            # dattri warns that it drops the negative eigenvalues, and then takes their root.
            (project,) = attributor.arnoldi_projectors
            with torch.no_grad():
                kept = project(attributor.task.get_param()[0][None])[0].isfinite()
            attributor.arnoldi_projectors = [lambda gradients: project(gradients)[:, kept]]
        attributor.task = self._task(loss, self._mean(self._lowered, batched=True))
        return attributor

    def _check_memory(self) -> int:
        """Refuse a curvature that is too large; return how many queries to solve for at once."""
        leaves = [module for module in self._model.modules() if not any(module.children())]
        widths: list[int] = []
        hooks = [m.register_forward_hook(lambda *io: widths.append(io[2].numel())) for m in leaves]
        self._model(self._probe[0][:1].clone())
        for hook in hooks:
            hook.remove()
        size, count, unit = self._gradient_size(), len(self._rows), self._network.dtype.itemsize
        one_pass = 3 * count * sum(widths) * unit
        needed = {
            "if_explicit": size * (2 * size * unit + one_pass),
            "if_cg": one_pass,
            "if_arnoldi": one_pass,
            "if_datainf": 2 * count * size * unit,
        }.get(self._kind, 0)
        self._budget.require(needed, f"the curvature of {self._kind}", "name fewer layers")
        if self._kind == "if_cg":
            return min(self._size, self._budget.bytes // one_pass)
        # DataInf's work space grows with the square of the number of queries.
        return int(self._size**0.5) if self._kind == "if_datainf" else self._size

    def _representer(self, cls: type, options: dict[str, Any]) -> Any:
        last = self._network.last_linear("Choose another attributor.")
        name = next(name for name, module in self._model.named_modules() if module is last)
        options.setdefault("final_linear_layer_name", name)

        def loss(logits: Tensor, labels: Tensor) -> Tensor:
            return nn.functional.cross_entropy(logits, labels)

        attributor = cls(self._task(loss, loss), **options)
        attributor.cache(self._loader(self._rows, self._size))
        return attributor


def _lift(batch: Sequence[Tensor]) -> tuple[Tensor, ...]:
    return tuple(part.unsqueeze(0) for part in batch)
