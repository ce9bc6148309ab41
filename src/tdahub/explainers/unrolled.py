"""The derivative of a measurement through all of training (MAGIC; Ilyas and Engstrom, 2025)."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tdahub._progress import progress
from tdahub._randomness import derive_seed, permutation
from tdahub.config.training import Training
from tdahub.data.batches import Inputs, take
from tdahub.errors import ExplainerError
from tdahub.explainers.base import Checkpoints, LoadCheckpoint, reads_queries, row_indices
from tdahub.explainers.gradient_explainer import GradientExplainer
from tdahub.gradients.budget import count, positive
from tdahub.gradients.caveats import caveat
from tdahub.gradients.network import as_explainer_error, even_spans, rows_of
from tdahub.gradients.options import takes_options
from tdahub.gradients.plain_run import plain_run, twice_differentiable
from tdahub.gradients.unrolling.optimizer import dots
from tdahub.gradients.unrolling.reverse_pass import ReversePass, Weights
from tdahub.gradients.unrolling.segments import check_replay_gap, replay_gap
from tdahub.objectives.generation import Generation
from tdahub.training.fixed_run import FixedRun
from tdahub.training.trainer import Trainer, required

# A trial run moves each row's weight by this much, which in all is as much as dropping 1 % of them.
_NUDGE = 0.1
_TRIED_RUNS = 3
# The trial is judged on this many training rows as queries, so that no choice of queries decides.
_PROBES = 8
_FRESH_MEMBERS = 8
_CURES = (
    "Smooth the training: give Adam an eps_root such as 1e-6, lower the learning rate, or use GELU "
    "and average pooling. Or average over more runs with members=, or use SOURCE."
)

Labelled = tuple[Inputs, Tensor]


class Unrolled(GradientExplainer):
    """The derivative of the measurement in each row's weight, back through every optimizer step.

    One more run, with slightly changed row weights, checks the derivative. If that has blown up,
    or misses what happens, there is a warning. Self-influence makes a query of every training row,
    so it is slow on mislabeling.

    Parameters
    ----------
    members : int, optional
        With 0, the main run is unrolled, as published. Otherwise this many fresh runs are, in pairs
        on complementary halves of the data, and a row gets the mean of those that trained on it.
        Each run's scores of a query are first scaled to the median length, so that none dominates.
        By default it is 8 with `fresh_runs`, and else 0.
    smoothing : float
        The least ``eps_root`` of a member's Adam, as a share of its first gradient's mean square.
        The default was chosen on a tune split of digits.
    member_training : dict, optional
        Keys of the card's ``training`` that members have otherwise. A rate that falls to 0 makes
        their scores less noisy, and fewer ``epochs`` buy more members in the same time.
    trainer, fresh_runs
        A benchmark gives its `Trainer`, and says whether its truth comes from fresh runs.
    seed : int
        Of the members' halves, initial weights and order.
    **options
        The `GradientOptions`, but for `layers` and `loss_fn`, which the card's training decides.
        `temperature` and `precision` apply to the measurement, and `batch_size` counts queries.
    """

    _loads_checkpoints = has_token_scores = True

    @takes_options
    def __init__(
        self,
        model: nn.Module,
        train_dataset: Any,
        checkpoints: Checkpoints = None,
        checkpoints_load_func: LoadCheckpoint | None = None,
        *,
        members: int | None = None,
        smoothing: float = 1.0,
        member_training: Mapping[str, Any] | None = None,
        trainer: Trainer | None = None,
        fresh_runs: bool = False,
        seed: int = 0,
        **options: Any,
    ) -> None:
        if options.get("layers") is not None or options.get("loss_fn") is not None:
            raise ExplainerError(
                "Unrolled follows the card's own weights and loss. Leave out layers and loss_fn."
            )
        super().__init__(model, train_dataset, checkpoints, checkpoints_load_func, **options)
        self._trainer, self._seed = required(trainer, "Unrolled"), seed
        if members is None:
            members = _FRESH_MEMBERS if fresh_runs else 0
        self._members = 0 if members == 0 else count("members", members)
        if self._members % 2 or (self._members and len(self.train_dataset) < 2):
            raise ExplainerError(
                f"members must be even, not {members}, and have two or more rows to share: they "
                "come in pairs that split the rows between them."
            )
        self._smoothing = 0 if smoothing == 0 else positive("smoothing", smoothing)
        if member_training and not self._members:
            raise ExplainerError("member_training changes the members' runs. Set members too.")
        with as_explainer_error():
            changes = {"num_checkpoints": 1, **(member_training or {})}
            recipe = self._trainer.main_run.recipe.model_dump() | changes
            self._recipe = Training.parse(recipe, "member_training")
        self._dtype = self.gradients.network.dtype
        self.has_token_scores &= type(self._trainer.main_run.objective) is Generation
        with self._differentiating():
            budget = self.gradients.plan.budget
            self._pass = ReversePass(self._run(0)[1], budget, options.get("batch_size"))
        self._trials: dict[int, Tensor] = {}  # by member: the probes' predicted and real changes

    @contextmanager
    def _differentiating(self) -> Iterator[None]:
        running = self.gradients.network.running()
        products = self._trainer.main_run.precision.products
        with running, products, plain_run(), twice_differentiable("Unrolled", "Use SOURCE."):
            yield

    @reads_queries
    def explain(self, test_data: Inputs, targets: Tensor) -> Tensor:
        return self._explained(test_data, targets, 0)[..., 0]

    @reads_queries
    def explain_tokens(self, test_data: Inputs, targets: Tensor, rows: Any = None) -> Tensor:
        if not self.has_token_scores:
            raise ExplainerError("Unrolled has scores by token only for generation. Use explain.")
        data = self._trainer.main_run.data
        rows = row_indices(rows, len(data))
        widths = torch.tensor([len(data[row][1]) for row in range(len(data))])
        shares = self._explained(test_data, targets, int(widths.max()))
        return shares[:, rows, : max([0, *widths[rows].tolist()])]

    @torch.inference_mode(False)
    def _explained(self, test_data: Inputs, targets: Tensor, tokens: int) -> Tensor:
        """Return ``[Q, N, tokens]``, or without `tokens` the rows' scores as ``[Q, N, 1]``."""
        inputs, targets, order = self.gradients.network.queries(test_data, targets)
        asked = inputs, self.gradients.derivatives.targets(inputs, targets)
        runs = max(1, self._members)
        total = torch.zeros(len(order), len(self.train_dataset), tokens or 1, dtype=self._dtype)
        if not len(order):
            return total
        lengths = total.new_zeros(runs, len(order))
        with self._differentiating(), progress("Runs", runs) as advance:
            for member in range(runs):
                rows, run = self._run(member)
                scores, slopes = self._unrolled(member, run, asked, tokens)
                length = _finite(scores.sum(2).norm(dim=1))
                total[:, rows] += scores.div_(length.masked_fill(length == 0, 1)[:, None, None])
                lengths[member] = length * slopes
                advance(1)
        runs_a_row = math.ceil(runs / 2)
        predicted, real = torch.cat(list(self._trials.values()), 1)
        if _is_mostly_noise(predicted, real, runs_a_row):
            caveat(
                "The derivative of training has blown up or is too rough, so much of Unrolled's "
                "scores is noise.",
                f"They miss most of the change in a trial run. {_CURES}",
            )
        total *= lengths.quantile(0.5, 0)[:, None, None] / runs_a_row
        return total[order.argsort()]

    def _run(self, member: int) -> tuple[Tensor, FixedRun]:
        """Return a member's training rows, and its run."""
        size = len(self.train_dataset)
        if not self._members:
            return torch.arange(size), self._trainer.main_run
        rows = permutation(size, self._seed, "halves", member // 2).tensor_split(2)[member % 2]
        seed = derive_seed(self._seed, "member", member)
        return rows, self._trainer.own_run(rows, seed, self._recipe, self._smoothing)

    def _unrolled(
        self, member: int, run: FixedRun, asked: Labelled, tokens: int
    ) -> tuple[Tensor, Tensor]:
        """Return the scores ``[Q, n, tokens or 1]`` and the slopes ``[Q]`` that scale them.

        The first time, it also tries the probes' scores on a run with nudged row weights.
        """
        if member >= _TRIED_RUNS or member in self._trials:
            return self._derive(run, [asked], None, tokens)[:2]
        rows = permutation(len(self.train_dataset), 0, "probes")[:_PROBES]
        probes = take(self.gradients.dataset, rows)
        signs = 1 - 2 * (permutation(len(run.data), 0, "nudge") % 2)
        nudge = _NUDGE * signs.to(self._dtype)
        nudged = run.end(1 + nudge.to(run.device)).weights
        self._trainer.models_trained += 1
        scores, slopes, changes = self._derive(run, [asked, probes], nudged, tokens)
        count = len(asked[1])
        self._trials[member] = torch.stack([scores[count:].sum(2) @ nudge, changes[count:]])
        return scores[:count], slopes[:count]

    def _derive(
        self, run: FixedRun, asked: list[Labelled], nudged: Weights | None, tokens: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the scores, the slopes, and how much `nudged` weights change each query."""
        scores, slopes, changes = [], [], [torch.empty(0)]

        def gradients(first: int, final: Weights, chunk: slice) -> Weights:
            if not chunk.start:
                if not self._members:
                    check_replay_gap("Unrolled", replay_gap(self.model, run, final))
                self.gradients.load(run.model.state_dict())  # Frozen layers are the run's own too.
                self.gradients.load(final)
            flat, lengths = self._directions(asked, first + chunk.start, first + chunk.stop)
            parts = self.gradients.by_parameter(flat)
            found = {n: parts[n].reshape(-1, *w.shape).contiguous() for n, w in final.items()}
            slopes.append(lengths.cpu())
            if nudged:
                moved = {name: nudged[name] - weight for name, weight in final.items()}
                changes.append(dots(found, moved).cpu())
            return found

        for block in even_spans(sum(len(targets) for _, targets in asked), self._pass.block_size):
            size = block.stop - block.start
            scores.append(self._pass.scores(run, size, partial(gradients, block.start), tokens))
            self._trainer.models_trained += 1
        return torch.cat(scores), torch.cat(slopes), torch.cat(changes)

    def _directions(self, asked: list[Labelled], start: int, stop: int) -> tuple[Tensor, Tensor]:
        """Return the directions ``[Q, P]`` and scales ``[Q]`` of a run of all that is `asked`."""
        zeros = self.gradients.network.zeros
        flat, scales = zeros(stop - start, self.gradients.n_parameters), zeros(stop - start)
        for inputs, targets in asked:
            own = slice(max(start, 0), max(stop, 0))
            if len(targets[own]):
                for at, batch in self.gradients.queries(rows_of(inputs, own), targets[own]):
                    at = at + own.start - start
                    flat[at], scales[at] = batch.with_scales(1).dense(), batch.scales
            start, stop = start - len(targets), stop - len(targets)
        return flat, scales


def _is_mostly_noise(predicted: Tensor, real: Tensor, runs: int) -> bool:
    """Return whether noise outweighs signal in a mean of `runs` that each predict this well.

    The part of the `real` changes that is missed counts as noise, and the rest as signal.
    """
    noise = (predicted - real).square().median()
    signal = real.square().median() - noise
    return bool(noise / runs > signal)


def _finite(lengths: Tensor) -> Tensor:
    if not lengths.isfinite().all():
        raise ExplainerError(
            f"The derivative of training has blown up, and is not finite. {_CURES}"
        )
    return lengths
