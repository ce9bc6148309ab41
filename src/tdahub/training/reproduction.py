"""Trials of what a training really does. No hash of its code can show that."""

from dataclasses import replace
from importlib.metadata import version
from itertools import combinations

import torch
from torch import Tensor

from tdahub._progress import notice
from tdahub._randomness import derive_seed, generator, permutation
from tdahub.data.batches import Inputs
from tdahub.data.text.examples import TextExamples
from tdahub.errors import ConfigError
from tdahub.training.batches import BatchPart
from tdahub.training.devices import attempt, repeatable
from tdahub.training.fixed_run import FixedRun
from tdahub.training.precision import processor
from tdahub.training.predict import predict
from tdahub.training.retraining import FORMAT_VERSION, Retraining, Run
from tdahub.training.scheduler import Scheduler, same_within_rounding
from tdahub.training.workers import Workers

_TRIAL_ROWS, _TRIAL_BATCH = 32, 512
_BATCH_ROWS = 8
# The recorded model may lie this many times as far from a retrained one as two of those lie apart.
_SPREADS = 1.5
# Its mean measurement may lie this many standard deviations from those of six seeds.
_DEVIATIONS = 6
# Where seeds change little, this share of what training changes is put down to rounding.
_ROUNDING = 0.05
_WEIGHT_STEP = 0.1


def arithmetic(device: torch.device) -> str:
    """Name what decides a training's rounding and its random draws, beside its own code."""
    versions = [f"{name} {version(name)}" for name in ("torch", "numpy", "transformers")]
    rounding = [processor(device), torch.backends.cpu.get_cpu_capability()]
    if device.type == "cpu":  # A GPU's name tells how it treats bfloat16.
        rounding.append(processor(device, True))
    return ", ".join([*rounding, *versions, f"retraining {FORMAT_VERSION}"])


def require_reproduced(
    retraining: Retraining, logits: Tensor, seed: int, workers: Workers, recorded_with: str | None
) -> Tensor:
    """Refuse a training that does not give the main model, whose `logits` were recorded.

    If they were `recorded_with` the present `arithmetic`, the main run's `seed` must give that very
    model. Any other need only lie within the spread between seeds. Return the summary under `seed`.
    """
    recorded, rows = retraining.summary(logits), torch.ones(len(retraining.train), dtype=torch.bool)

    def trained(seeds: list[int]) -> list[Tensor]:
        runs = [Run(rows, each, place=place) for place, each in enumerate(seeds)]
        return [outcome.outputs for outcome in Scheduler(retraining, workers).outcomes(runs)]

    (own,) = trained([seed])
    if same_within_rounding(own, recorded):
        return own
    # A cluster's nodes may round otherwise, and some of a GPU's kernels never repeat themselves.
    is_exact = recorded_with == arithmetic(retraining.device) and not workers.ray
    if is_exact and (
        retraining.device.type == "cpu" or same_within_rounding(own, *trained([seed]))
    ):
        found = "Under the build's own seed and arithmetic it ends elsewhere"
    else:
        models = [own, *trained([derive_seed(seed, "spread", repeat) for repeat in range(5)])]
        if _is_among(recorded, models, retraining.summary(_untrained_logits(retraining, seed))):
            return own
        found = "That model lies outside the spread between six seeds"
    what = "train_fn" if retraining.train_fn else "The card's training"
    origin = "checkpoints=" if retraining.adopted else "the benchmark's build"
    raise ConfigError(
        f"{what} does not reproduce the model from {origin}, so retraining would measure another "
        f"one. {found}, by {_distance(own, recorded):.3g} in the queries' "
        f"{retraining.objective.measurement()}. Give the recipe, the settings and the untrained "
        "model= that made that model, and seed any generator of your own with `seed`."
    )


def _is_among(recorded: Tensor, models: list[Tensor], untrained: Tensor) -> bool:
    """Return whether a summary could be one more of `models`, query by query and on average."""
    rounding = _ROUNDING * _distance(untrained, recorded)
    gap = min(_distance(each, recorded) for each in models)
    spread = max(_distance(*pair) for pair in combinations(models, 2))
    # A longer or shorter training moves all queries one way, which seeds hardly do.
    shifts = torch.stack([(each - recorded)[:, 0].mean() for each in models])
    is_level = shifts.mean().abs() <= max(_DEVIATIONS * float(shifts.std()), rounding)
    return bool(is_level) and gap <= max(_SPREADS * spread, rounding)


def require_learning_from_rows(retraining: Retraining, seed: int) -> None:
    """Refuse a `train_fn` that does not repeat itself, or does not learn the rows that it is given.

    It is tried on a few rows, whose effect is large. If it cannot pass on so few, they are repeated
    to fill a large batch, and then to the length that it will get later.
    """
    size = len(retraining.train)
    if not retraining.train_fn or size < 2:
        return
    notice("Trying train_fn on some of the rows")
    few = min(size // 2, _TRIAL_ROWS)
    sets = permutation(size, seed, "trial")[: 2 * few].view(2, few)
    for length in sorted({few, min(size, _TRIAL_BATCH)} - {size}):
        with attempt(Exception):  # A function may need more rows, for any reason.
            if not _fault_on(retraining, sets, length, seed):
                return
    if fault := _fault_on(retraining, sets, size, seed):
        raise ConfigError(fault)


def _fault_on(retraining: Retraining, sets: Tensor, length: int, seed: int) -> str | None:
    """Train on each of two `sets` ``[2, n]`` of rows and on the first again. Say what is wrong."""
    trial = retraining.on(retraining.train.subset(sets.flatten()))
    run = Run(torch.ones(length, dtype=torch.bool), seed, keep_logits=True)
    one, other = map(retraining.train.subset, sets[:, torch.arange(length) % sets.shape[1]])
    given = [one, other, one]
    # Tasks plant changes in classes, so a function must take those from its rows too.
    if trial.objective.labels == "classes" and not one.labels.equal(other.labels):
        given.append(one.with_labels(other.labels))
    outcomes = [replace(trial, train=rows).run((run,))[0] for rows in given]
    if not all(outcome.converged for outcome in outcomes):
        return "train_fn left weights that are NaN or infinite. Lower its rate."
    logits = [*(outcome.outputs for outcome in outcomes), _untrained_logits(trial, seed)]
    first, second, again, *relabelled, untrained = map(trial.summary, logits)
    if 4 * _distance(first, again) > _distance(first, second):
        return (
            "train_fn gave two different models for the same rows and seed. It must train its "
            "`model` argument and no global one, resume from no earlier call, and seed any "
            "generator of its own with `seed`."
        )

    def is_harmed(which: int) -> bool:
        """Whether a model is worse on its own rows than the other, and far worse than at first."""
        rows = torch.arange(sets.numel()).view_as(sets)[which]
        targets = trial.queries.take(rows)[1]
        own, crossed, unfitted = (
            float(trial.objective.mean_loss(logits[model][rows], targets))
            for model in (which, 1 - which, -1)
        )
        return own > max(crossed, unfitted + max(abs(unfitted) / 2, 0.5))

    # Only plain faults count: smoothing or class weights may well raise the loss of some rows.
    moved = min(_distance(first, each) for each in (second, *relabelled))
    if moved > 1e-4 * _distance(first, untrained) and not (is_harmed(0) and is_harmed(1)):
        return None
    return (
        "train_fn does not learn from its `dataset`: other rows or labels there give the same "
        "model, or one that does not fit them. A benchmark passes rows with planted changes, or a "
        "subset, so make the DataLoader from that argument, and keep no rows from an earlier "
        "call. For a model that is trained already, pass checkpoints= instead."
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
    recipe = retraining.recipe.model_copy(update={"precision": "float32"})  # to see small effects
    run = FixedRun(model.to(device), data, recipe, 0, retraining.objective)
    state, batch, places = run.start(), next(run.batches()), torch.arange(len(rows), device=device)
    inputs, targets = run.data.take(places.to(run.data.labels.device))
    weights = {name: weight.clone().requires_grad_() for name, weight in state.weights.items()}
    kept = max(len(rows) // 2, 1)

    def gradient(order: Tensor) -> Tensor:
        part = BatchPart(places, _rows_of(inputs, order), targets.to(device)[order], len(rows))
        with repeatable(device), run.drawing_from(state):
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
