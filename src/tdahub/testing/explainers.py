"""The explainer contract as checks that anyone can run on their own class."""

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tdahub._randomness import seeded
from tdahub.data.batches import Inputs, take
from tdahub.data.text.padding import IGNORE, collate
from tdahub.errors import ConfigError, suggest
from tdahub.explainers.construct import keywords, make_explainer
from tdahub.gradients.text_network import network_for
from tdahub.gradients.text_rows import are_answers, real_tokens
from tdahub.models.isolation import isolated
from tdahub.objectives.base import Objective
from tdahub.objectives.resolving import default_objective, resolve_objective
from tdahub.testing.problems import Problem, default_problem

_QUERIES = 12
_KINDS = ("tensors", "text", "generation")


class _Trial:
    """One explainer on one problem. The queries are the first training examples."""

    def __init__(
        self,
        cls: type,
        kwargs: Mapping[str, Any] | None,
        model: Any,
        data: Any,
        rtol: float,
        kind: str,
    ) -> None:
        if (model is None) != (data is None):
            raise ConfigError("Give both model and train_dataset, or neither.")
        if kind not in _KINDS:
            raise ConfigError(f"Unknown kind {kind!r}. {suggest(kind, _KINDS)}")
        own = None if model is None else Problem(model, data, [model.state_dict()])
        self._problem = problem = own or default_problem(kind)
        self._cls, self._kwargs, self._kind, self.rtol = cls, kwargs, kind, rtol
        self.model, self.data = problem.model, problem.data
        self.rows = torch.arange(min(_QUERIES, len(self.data)))
        self.checks = {k: v for k, v in _CHECKS.items() if k != "padding" or kind != "tensors"}

    @cached_property
    def _objective(self) -> Objective | None:
        """What a benchmark would give a constructor that names it."""
        if "objective" not in keywords(self._cls)[0]:
            return None
        if self._kind == "generation":
            return resolve_objective("generation")
        return default_objective(network_for(self.model, self.data).sample_outputs)

    def make(self, model: nn.Module | None = None) -> Any:
        paths = {f"checkpoint_{index}": state for index, state in enumerate(self._problem.states)}
        text: dict[str, Any] = {} if self._kind == "tensors" else {"collate_fn": collate}
        if self._problem.tokenizer is not None:
            text["tokenizer"] = self._problem.tokenizer

        default = "generation" if self._kind == "generation" else "classification"

        def load(target: nn.Module, path: Any) -> float:
            target.load_state_dict(paths[str(path)])
            return 0.2

        return make_explainer(
            self._cls,
            self._kwargs,
            model=isolated(self.model).eval() if model is None else model,
            train_dataset=self.data,
            checkpoints=list(paths),
            checkpoints_load_func=load,
            offered={
                "measurement": "log_prob" if self._kind == "generation" else "margin",
                "objective": self._objective,
                "seed": 0,
                "device": str(next(self.model.parameters(), torch.empty(0)).device),
                "training": self._problem.training,
                "trainer": self._problem.trainer(resolve_objective(default)),
                **text,
            },
        )

    def explain(self, explainer: Any, rows: Tensor) -> Tensor:
        return _copied(explainer.explain(*take(self.data, rows)))

    @cached_property
    def explainer(self) -> Any:
        return self.make()

    @cached_property
    def scores(self) -> Tensor:
        return self.explain(self.explainer, self.rows)

    def same(self, got: Tensor, expected: Tensor, fault: str) -> None:
        _require(
            got.shape == expected.shape,
            f"expected the shape {list(expected.shape)}, got {list(got.shape)}",
        )
        error, scale = (got - expected).abs().max(), expected.abs().max()
        _require(
            error <= self.rtol * scale, f"{fault}: by {error:.3g}, in scores up to {scale:.3g}"
        )


def _copied(scores: Any) -> Tensor:
    _require(
        isinstance(scores, Tensor | np.ndarray),
        f"expected a tensor or an array, got {type(scores).__name__}",
    )
    return torch.as_tensor(scores).detach().cpu().clone()


def _require(holds: bool | Tensor, fault: str) -> None:
    if not holds:
        raise AssertionError(fault)


def _shape(trial: _Trial) -> None:
    for scores, count in (
        (trial.scores, len(trial.rows)),
        (trial.explain(trial.explainer, trial.rows[:1]), 1),
    ):
        expected = [count, len(trial.data)]
        _require(
            list(scores.shape) == expected and scores.is_floating_point(),
            f"expected floats [B, N] = {expected}, got {scores.dtype} {list(scores.shape)}",
        )


def _finite(trial: _Trial) -> None:
    _require(trial.scores.isfinite().all(), "explain returned NaN or infinity")


def _sign(trial: _Trial) -> None:
    above = int((trial.scores.diagonal() > trial.scores.median(1).values).sum())
    _require(
        2 * above > len(trial.rows),
        f"only {above} of {len(trial.rows)} training examples, given as queries, scored themselves "
        "above the median. Positive must mean that training on an example raises the measurement",
    )


def _seed(trial: _Trial) -> None:
    runs = []
    for ambient in (1, 2):
        with seeded(ambient):
            runs.append(trial.explain(trial.make(), trial.rows))
    trial.same(runs[0], runs[1], "two explainers with the same seed differ")


def _batch_size(trial: _Trial) -> None:
    parts = [trial.explain(trial.explainer, rows) for rows in trial.rows.tensor_split([1, 6])]
    trial.same(torch.cat(parts), trial.scores, "the batch size changes the scores")


def _order(trial: _Trial) -> None:
    backwards = trial.explain(trial.explainer, trial.rows.flip(0))
    trial.same(backwards.flip(0), trial.scores, "the order of the queries changes their scores")


def _padding(trial: _Trial) -> None:
    batch, targets = take(trial.data, trial.rows)
    inputs: Any = {**batch, "attention_mask": real_tokens(batch).long()}  # type: ignore[dict-item]
    for side, extra in (("right", (0, 3)), ("left", (3, 0))):
        padded = {name: nn.functional.pad(x, extra) for name, x in inputs.items()}
        wanted = (
            nn.functional.pad(targets, extra, value=IGNORE) if are_answers(targets) else targets
        )
        scores = _copied(trial.explainer.explain(padded, wanted))
        trial.same(scores, trial.scores, f"padding on the {side} changes the scores")


def _self_influence(trial: _Trial) -> None:
    _require(hasattr(trial.explainer, "self_influence"), "there is no self_influence method")
    every = torch.arange(len(trial.data))
    rows = every[:: max(1, len(every) // 64)]
    expected = trial.explain(trial.explainer, rows)[torch.arange(len(rows)), rows]
    # The second size leaves a last batch that is short.
    for size in (len(every), 7):
        got = _copied(trial.explainer.self_influence(batch_size=size))
        _require(got.shape == every.shape, f"expected [N] = [{len(every)}], got {list(got.shape)}")
        trial.same(got[rows], expected, "self_influence differs from the diagonal of explain")


def _model_state(model: nn.Module) -> dict[str, Any]:
    modules = dict(model.named_modules())
    return {
        "weights or buffers": {k: (v.dtype, v.tolist()) for k, v in model.state_dict().items()},
        "requires_grad": [p.requires_grad for p in model.parameters()],
        "gradients": [p.grad is None for p in model.parameters()],
        "modules or their mode": {name: (type(m), m.training) for name, m in modules.items()},
        "hooks": [
            [len(value) for key, value in vars(m).items() if key.endswith("_hooks")]
            for m in modules.values()
        ],
    }


def _model_unchanged(trial: _Trial) -> None:
    model = isolated(trial.model).eval()
    before = _model_state(model)
    explainer = trial.make(model)
    trial.explain(explainer, trial.rows)
    if hasattr(explainer, "self_influence"):
        explainer.self_influence(batch_size=32)
    changed = [part for part, value in _model_state(model).items() if value != before[part]]
    _require(not changed, f"the model was left with other {', '.join(changed)}")


def _fields(inputs: Inputs) -> list[Tensor]:
    return [inputs] if isinstance(inputs, Tensor) else list(inputs.values())


def _queries_unchanged(trial: _Trial) -> None:
    inputs, targets = take(trial.data, trial.rows)
    given = [*_fields(inputs), targets]
    before = [tensor.clone() for tensor in given]
    trial.explainer.explain(inputs, targets)
    _require(all(map(torch.equal, given, before)), "explain changed its inputs or targets")


_CHECKS: dict[str, Callable[[_Trial], None]] = {
    "shape": _shape,
    "finite": _finite,
    "sign": _sign,
    "seed": _seed,
    "batch_size": _batch_size,
    "order": _order,
    "padding": _padding,
    "self_influence": _self_influence,
    "model_unchanged": _model_unchanged,
    "queries_unchanged": _queries_unchanged,
}


def _skipped(cls: type, skip: Mapping[str, str] | None) -> dict[str, str]:
    skipped = {**getattr(cls, "inapplicable_checks", {}), **(skip or {})}
    for name in skipped.keys() - _CHECKS.keys():
        raise ConfigError(f"There is no check {name!r} to skip. {suggest(name, _CHECKS)}")
    return skipped


def check_explainer(
    cls: type,
    kwargs: Mapping[str, Any] | None = None,
    *,
    model: nn.Module | None = None,
    train_dataset: Any = None,
    skip: Mapping[str, str] | None = None,
    rtol: float = 1e-3,
    kind: str = "tensors",
) -> None:
    """Run every check, and raise one `AssertionError` that lists those that fail.

    Parameters
    ----------
    cls, kwargs
        The explainer and its ``expl_kwargs``.
    model, train_dataset : optional
        A small trained model and its data. Unless it is a classifier, give its ``objective`` in
        `kwargs`. By default a 10-16-3 MLP with the layers ``fc_1``, ``relu_1`` and ``fc_2``, on 60
        examples, with two checkpoints.
    skip : dict, optional
        Check name -> why it cannot apply. It adds to the class's ``inapplicable_checks``.
    rtol : float
        How far equal scores may differ, as a share of the largest.
    kind : {"tensors", "text", "generation"}
        The last two add the check that padding changes nothing. Their default models are a tiny
        BERT classifier and a tiny GPT-2.
    """
    trial = _Trial(cls, kwargs, model, train_dataset, rtol, kind)
    skipped, faults = _skipped(cls, skip), []
    for name, check in trial.checks.items():
        if name not in skipped:
            try:
                check(trial)
            except AssertionError as error:
                faults.append(f"\n  {name}: {error}")
                # The other checks index into the scores and compare them.
                if name in ("shape", "finite"):
                    break
    _require(not faults, f"{cls.__name__} breaks the explainer contract:{''.join(faults)}")


def parametrize_with_checks(
    explainers: Iterable[type | tuple[type, Mapping[str, Any]]],
    *,
    model: nn.Module | None = None,
    train_dataset: Any = None,
    skip: Mapping[str, str] | None = None,
    rtol: float = 1e-3,
    kind: str = "tensors",
) -> Any:
    """Return a pytest mark that makes one test of each explainer and check.

    `explainers` holds classes or ``(class, kwargs)`` pairs; the rest is as in `check_explainer`.

    Examples
    --------
    ::

        @parametrize_with_checks([Mine, (Mine, {"damping": 0.1})])
        def test_contract(check):
            check()
    """
    import pytest

    cases = []
    for entry in explainers:
        cls, kwargs = entry if isinstance(entry, tuple) else (entry, {})
        trial, skipped = _Trial(cls, kwargs, model, train_dataset, rtol, kind), _skipped(cls, skip)
        shown = (f"{k}={v}" if isinstance(v, str | int | float) else k for k, v in kwargs.items())
        label = f"{cls.__name__}({','.join(shown)})"
        for name, check in trial.checks.items():
            marks = [pytest.mark.skip(reason=skipped[name])] if name in skipped else []
            cases.append(pytest.param(partial(check, trial), id=f"{label}-{name}", marks=marks))
    return pytest.mark.parametrize("check", cases)
