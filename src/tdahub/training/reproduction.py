"""Trials of what a training really does. No hash of its code can show that."""

from contextlib import suppress
from dataclasses import replace
from itertools import combinations

import torch
from torch import Tensor

from tdahub._progress import notice
from tdahub._randomness import derive_seed, generator, permutation
from tdahub.data.batches import Inputs
from tdahub.data.text.examples import TextExamples
from tdahub.errors import ConfigError
from tdahub.training.batches import BatchPart
from tdahub.training.fixed_run import FixedRun
from tdahub.training.predict import predict
from tdahub.training.retraining import Retraining, Run
from tdahub.training.scheduler import Scheduler, same_within_rounding
from tdahub.training.workers import Workers

_TRIAL_ROWS = 32
_BATCH_ROWS = 8
# The recorded model may lie this many times as far from a retrained one as two of those lie apart.
_SPREADS = 1.5
# Where seeds change little, this share of what training changes is put down to rounding.
_ROUNDING = 0.05
_WEIGHT_STEP = 0.1


def require_reproduced(
    retraining: Retraining, logits: Tensor, seed: int, workers: Workers
) -> Tensor:
    """Refuse a training that does not give the main model, whose `logits` were recorded.

    Under the main run's `seed` it should give that very model. One from another processor or from
    checkpoints need only lie within the spread between seeds. Return the summary under `seed`.
    """
    scheduler, recorded = Scheduler(retraining, workers), retraining.summary(logits)
    seeds = [seed, *(derive_seed(seed, "spread", repeat) for repeat in range(5))]
    rows, found = torch.ones(len(retraining.train), dtype=torch.bool), []
    for further in (seeds[:1], seeds[1:3], seeds[3:]):
        runs = [Run(rows, each, place=place) for place, each in enumerate(further)]
        found += [outcome.outputs for outcome in scheduler.outcomes(runs)]
        if same_within_rounding(found[0], recorded):
            return found[0]
        gap = min(_distance(each, recorded) for each in found)
        spread = max((_distance(*pair) for pair in combinations(found, 2)), default=0.0)
        untrained = retraining.summary(_untrained_logits(retraining, seed))
        if gap <= max(_SPREADS * spread, _ROUNDING * _distance(untrained, recorded)):
            return found[0]
    what = "train_fn" if retraining.train_fn else "The card's training"
    origin = "checkpoints=" if retraining.adopted else "the benchmark's build"
    raise ConfigError(
        f"{what} does not reproduce the model from {origin}, so retraining would measure another "
        f"one. On all rows it ends {gap:.3g} away in the queries' "
        f"{retraining.objective.measurement()}, and its own seeds end up to {spread:.3g} apart. "
        "Give the recipe, the settings and the untrained model= that made that model."
    )


def require_learning_from_rows(retraining: Retraining, seed: int) -> None:
    """Refuse a `train_fn` that does not repeat itself, or does not learn the rows that it is given.

    It is tried on a few rows. If it cannot show both on so few, it gets as many as it will later.
    """
    order = permutation(size := len(retraining.train), seed, "trial")
    if not retraining.train_fn or size < 2:
        return
    notice("Trying train_fn on some of the rows")
    with suppress(Exception):  # A function may need more rows, for any reason.
        if not _fault_on(retraining, order[: min(size // 2, _TRIAL_ROWS) * 2].view(2, -1), seed):
            return
    halves = order[: size // 2 * 2].view(2, -1)
    if fault := _fault_on(retraining, halves[:, torch.arange(size) % (size // 2)], seed):
        raise ConfigError(fault)


def signature(retraining: Retraining, seed: int) -> list[float]:
    """Return what a short training makes of a few queries, or nothing if it needs more rows."""
    rows = permutation(len(retraining.train), seed, "trial")[:_TRIAL_ROWS]
    queries = retraining.queries.subset(torch.arange(min(len(retraining.queries), _BATCH_ROWS)))
    trial = replace(retraining.on(queries), train=retraining.train.subset(rows))
    with suppress(Exception):
        (outcome,) = trial.run((Run(torch.ones(len(rows), dtype=torch.bool), seed),))
        return outcome.outputs[:, 0].tolist() if outcome.converged else []
    return []


def has_signature(retraining: Retraining, seed: int, recorded: list[float]) -> bool:
    """Return whether the training surely still does what it did. A short one hardly drifts."""
    then = torch.tensor(recorded)
    now = torch.tensor(signature(retraining, seed) if recorded else [])
    return len(now) == len(then) > 0 and bool((now - then).norm() <= 1e-3 * then.norm())


def _fault_on(retraining: Retraining, sets: Tensor, seed: int) -> str | None:
    """Train on each of two `sets` ``[2, n]`` of rows and on the first again. Say what is wrong."""
    judged = sets[:, : 8 * _TRIAL_ROWS]
    trial = retraining.on(retraining.train.subset(judged.flatten()))
    run = Run(torch.ones(sets.shape[1], dtype=torch.bool), seed, keep_logits=True)
    outcomes = [
        replace(trial, train=retraining.train.subset(rows)).run((run,))[0]
        for rows in sets[[0, 1, 0]]
    ]
    if not all(outcome.converged for outcome in outcomes):
        return "train_fn left weights that are NaN or infinite. Lower its rate."
    first, second, again = (trial.summary(outcome.outputs) for outcome in outcomes)
    if 4 * _distance(first, again) > _distance(first, second):
        return (
            "train_fn gave two different models for the same rows and seed. It must train its "
            "`model` argument and no global one, resume from no earlier call, and seed any "
            "generator of its own with `seed`."
        )

    def loss(logits: Tensor, which: int) -> float:
        rows = torch.arange(judged.numel()).view_as(judged)[which]
        return float(trial.objective.mean_loss(logits[rows], trial.queries.take(rows)[1]))

    untrained = _untrained_logits(trial, seed)
    own = [loss(outcomes[which].outputs, which) for which in (0, 1)]
    crossed = [loss(outcomes[1 - which].outputs, which) for which in (0, 1)]
    if sum(own) < sum(crossed) and all(own[which] < loss(untrained, which) for which in (0, 1)):
        return None
    return (
        "train_fn does not learn from its `dataset`: given other rows, its model does not fit "
        "those better. A benchmark passes rows with planted changes, or a subset, so make the "
        "DataLoader from that argument, and keep no rows from an earlier call. For a model that "
        "is trained already, pass checkpoints= instead."
    )


def _untrained_logits(retraining: Retraining, seed: int) -> Tensor:
    model = retraining.fresh_model(seed).to(retraining.device)
    return predict(model, retraining.queries, retraining.objective)


def _distance(first: Tensor, second: Tensor) -> float:
    """Return the root mean square difference of two summaries, in their first measurement."""
    return float((first[:, 0].double() - second[:, 0].double()).square().mean().sqrt())


def require_replayable(retraining: Retraining) -> None:
    """Refuse a run that cannot be repeated, or in which a row of weight 0 would still count."""
    recipe, device = retraining.recipe, retraining.device
    if retraining.adopted:
        reason = "it was trained elsewhere. Use the card's training without checkpoints="
    elif recipe is None:
        reason = "a train_fn cannot be replayed. Give the card a training section in its place"
    elif recipe.scheduler == "reduce_on_plateau":
        reason = "under reduce_on_plateau the rates depend on the rows. Use another scheduler"
    elif device.type not in ("cpu", "cuda"):
        reason = f"dropout cannot be replayed on {device.type}. Use cpu or cuda"
    elif not (reason := _impurity(retraining)):
        return
    raise ConfigError(f"There is no fixed run of this model, as {reason}, or a fresh run.")


@torch.inference_mode(False)
def _impurity(retraining: Retraining) -> str:
    """Take a gradient without half of a batch: twice, and once more with other rows there."""
    assert retraining.recipe
    rows = permutation(len(retraining.train), 0, "trial")[:_BATCH_ROWS]
    if isinstance(retraining.train, TextExamples):
        # The rows that stay are the shorter ones, so that the batch has padding either way.
        rows = rows[retraining.train.lengths[rows].argsort()]
    model, noise = retraining.fresh_model(0), generator(0, "trial")
    for weight in model.parameters():
        if not weight.any():  # Zeros hide the layers below them, until training has moved them.
            weight.data = 0.1 * torch.randn(weight.shape, generator=noise).to(weight)
    data, device = retraining.train.subset(rows), retraining.device
    run = FixedRun(model.to(device), data, retraining.recipe, 0, retraining.objective)
    state, batch, places = run.start(), next(run.batches()), torch.arange(len(rows), device=device)
    inputs, targets = run.data.take(places.to(run.data.labels.device))
    weights = {name: weight.clone().requires_grad_() for name, weight in state.weights.items()}
    kept = max(len(rows) // 2, 1)

    def gradient(order: Tensor) -> Tensor:
        part = BatchPart(places, _rows_of(inputs, order), targets.to(device)[order], len(rows))
        with run.drawing_from(state):
            grads = run.gradients(weights, replace(batch, parts=[part]), (places < kept).float())
        return torch.cat([grad.flatten() for grad in grads.values()])

    buffers = [buffer.clone() for buffer in model.buffers()]
    first, again, beside_others = gradient(places), gradient(places), gradient(places % kept)
    like_batch_norm = "as in batch normalisation, so a dropped row would count. Use other layers"
    rounding = max(1e-4, 4 * torch.finfo(first.dtype).eps) * first.norm()
    if not all(map(torch.equal, buffers, model.buffers())):
        return f"its buffers change as it trains, {like_batch_norm}"
    if (again - first).norm() > rounding:
        return "it draws from another generator than torch's. Draw from torch's"
    if (beside_others - first).norm() > rounding:
        return f"it mixes a batch's rows, {like_batch_norm}"
    return ""


def _rows_of(inputs: Inputs, rows: Tensor) -> Inputs:
    if isinstance(inputs, Tensor):
        return inputs.to(rows.device)[rows]
    return {name: tensor.to(rows.device)[rows] for name, tensor in inputs.items()}


def replay_checks(retraining: Retraining, seed: int, workers: Workers) -> tuple[Tensor, float]:
    """Return the logits of the fixed run on all rows, and its `metasmoothness`."""
    signs = 1 - 2 * (permutation(len(retraining.train), seed, "metasmoothness") % 2)
    runs = [
        Run(1 + n * _WEIGHT_STEP * signs, seed, True, n, keep_logits=True, keep_weights=True)
        for n in range(3)
    ]
    outcomes = list(Scheduler(retraining, workers).outcomes(runs))
    names = [n for n, w in retraining.fresh_model(seed).named_parameters() if w.requires_grad]
    vectors = (torch.cat([each.weights[n].flatten() for n in names]).double() for each in outcomes)
    return outcomes[0].outputs, metasmoothness(*vectors)


def metasmoothness(first: Tensor, second: Tensor, third: Tensor) -> float:
    """Return the share of parameters that move the same way twice, each counted by its movement.

    The arguments ``[P]`` are trained at the row weights 1, 1 + hv and 1 + 2hv.
    """
    moved, same_way = (third - first).abs(), (second - first) * (third - second) > 0
    return float(moved[same_way].sum() / moved.sum()) if moved.any() else 1.0
