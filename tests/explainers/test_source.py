"""`SOURCE` against its formula in dense matrices."""

import copy

import pytest
import torch
from torch import nn
from torch.func import functional_call, jacrev

from tdahub.errors import ExplainerError
from tdahub.explainers import SOURCE
from tdahub.objectives.classification import margins
from tdahub.testing import check_explainer
from tests.explainers.runs import ROWS, run_of, text_run


def small():
    return nn.Sequential(nn.Linear(5, 4), nn.Tanh(), nn.Linear(4, 3))


def joined(named, layer):
    return torch.cat([named[f"{layer}.weight"], named[f"{layer}.bias"][..., None]], -1)


def at(run, weights, layer):
    """Return the layer's inputs, and the logits' Jacobian in its matrix, Hessian and gradient."""
    inputs, labels = run.queries(ROWS)
    model = copy.deepcopy(run.model)
    model.load_state_dict(weights)
    p = model(inputs).detach().softmax(1)
    jacobian = joined(jacrev(lambda w: functional_call(model, w, inputs))(dict(weights)), layer)
    entering = nn.functional.pad(model[:layer](inputs).detach(), (0, 1), value=1)
    return entering, jacobian, p.diag_embed() - p[:, None] * p[..., None], p - torch.eye(3)[labels]


def by_formula(run, per_step):
    """Two segments of six steps, each sampled after its second and its fifth."""
    steps = list(run.trainer.replay())
    states = [run.trainer.step(*step) for step in steps]
    inputs, labels = run.queries()
    queries = jacrev(lambda w: margins(functional_call(run.model, w, inputs), labels))(
        dict(states[-1].weights)
    )
    decay, scores = run.trainer.main_run.recipe.options("optimizer")["weight_decay"], 0
    for layer in (0, 2):
        carried = joined(queries, layer).flatten(1)
        for first in (6, 0):
            rates = torch.tensor([batch.lr for _, batch in steps[first : first + 6]], dtype=float)
            divisors = [joined(per_step(state), layer) for state in states[first : first + 6]]
            slow = torch.tensordot(rates, torch.stack(divisors), 1) / rates.sum() ** 2
            rows, columns = slow.mean(1).rsqrt(), (slow.mean(0) / slow.mean()).rsqrt()
            parts = zip(*(at(run, states[first + n].weights, layer) for n in (1, 4)), strict=True)
            entering, jacobian, hessian, slope = map(torch.cat, parts)
            leaving = jacobian[..., -1] * rows
            left = torch.einsum("nco,ncd,ndp->op", leaving, hessian, leaving)
            right = (entering * columns).T @ (entering * columns)
            basis = torch.kron(*(torch.linalg.eigh(x)[1].contiguous() for x in (left, right)))
            scale, jacobian = torch.outer(rows, columns).flatten(), jacobian.flatten(2)
            rotated = jacobian * scale @ basis
            values = torch.einsum("ncp,ncd,ndp->p", rotated, hessian, rotated) / (2 * ROWS)
            # AdamW's decay is not divided like a gradient.
            values += decay * (
                rates.sum() if "square" in states[0].moments["0.bias"] else 1 / slow.mean()
            )
            curvature = basis * values @ basis.T
            flow = torch.linalg.matrix_exp(-curvature)
            gain = torch.linalg.solve(curvature, torch.eye(len(flow)) - flow)
            grads = torch.einsum("nc,ncp->np", slope, jacobian).view(2, ROWS, -1).mean(0)
            scores -= (carried * scale) @ gain @ (grads * scale).T / ROWS
            carried = (carried * scale) @ flow / scale
    return scores


def with_momentum(state):
    return {name: torch.full_like(weight, 1 - 0.8) for name, weight in state.weights.items()}


def under_adam(state):
    correction = 1 - 0.999**state.steps
    return {name: (x["square"] / correction).sqrt() + 1e-8 for name, x in state.moments.items()}


@pytest.mark.parametrize(
    ("optimizer", "options", "per_step"),
    [("sgd", {"momentum": 0.8}, with_momentum), ("adamw", {}, under_adam)],
)
def test_the_scores_equal_the_dense_formula(optimizer, options, per_step):
    options = options | {"weight_decay": 0.05}
    run = run_of(small, optimizer=optimizer, optimizer_kwargs=options, scheduler="linear", epochs=4)
    explainer = run.explainer(SOURCE, segments=2, curvature="exact")
    torch.testing.assert_close(explainer.explain(*run.queries()), by_formula(run, per_step))


@pytest.mark.parametrize("kind", ["tensors", "generation"])
def test_it_keeps_the_contract(kind):
    run = run_of(lr=0.2) if kind == "tensors" else text_run(kind, optimizer="adam", lr=0.002)
    kwargs = {"trainer": run.trainer, "segments": 2, "samples": 1}
    check_explainer(SOURCE, kwargs, model=run.model, train_dataset=run.data, kind=kind)


def test_more_segments_than_steps_give_each_step_its_own():
    run = run_of(optimizer="rmsprop", lr=0.01)
    each, more = (run.explainer(SOURCE, segments=n).explain(*run.queries()) for n in (6, 20))
    torch.testing.assert_close(each, more)


def test_without_a_trainer_the_error_says_how_to_get_one():
    run = run_of()
    with pytest.raises(ExplainerError, match=r"bench.evaluate\(SOURCE\)"):
        SOURCE(run.model, run.data)
