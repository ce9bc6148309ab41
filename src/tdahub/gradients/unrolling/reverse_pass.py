"""A run's final weights, differentiated in its row weights within a budget of memory."""

import copy
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import chain, count, islice
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from tdahub._progress import progress
from tdahub.gradients.budget import Budget
from tdahub.gradients.network import even_spans
from tdahub.gradients.unrolling.optimizer import WEIGHT, OptimizerStep
from tdahub.objectives.generation import GenerationByToken
from tdahub.training.devices import attempt, repeatable
from tdahub.training.fixed_run import Batch, FixedRun, State

Weights = Mapping[str, Tensor]
# On a CPU, a step is quickest while what it makes for its queries stays in the cache.
_CPU_CHUNK_BYTES = 2**24
_LEAST_CHUNK = 8  # fewer queries do not repay the work that a chunk shares


class Hessian:
    """Autograd goes through the gradient's graph, once for a block of queries.

    Each row has a weight or, with `tokens`, each of that many targets of a row has one.

    Attributes
    ----------
    columns : Tensor
        ``[B]``: which of all rows' weights the batch has, in the order that `pull` gives them in.
    grads : dict
        The gradients of the batch's loss.
    """

    def __init__(self, run: FixedRun, state: State, batch: Batch, tokens: int = 0) -> None:
        own = [part.rows for part in batch.parts]
        if tokens:
            run = copy.copy(run)
            run.objective = GenerationByToken()
            positions = torch.arange(tokens, device=run.device)
            own = [p.rows[:, None] * tokens + positions[: p.targets.shape[1]] for p in batch.parts]
        self._run, self.columns = run, torch.cat([each.flatten() for each in own])
        self._weights = {name: w.detach().requires_grad_() for name, w in state.weights.items()}
        like = next(iter(self._weights.values()))
        self._row_weights = like.new_ones(len(self.columns), requires_grad=True)
        # Numbered within the batch, or every step would give a derivative in all N weights.
        places = torch.arange(len(self.columns), device=run.device)
        groups = map(Tensor.view_as, places.split([each.numel() for each in own]), own)
        parts = [part._replace(rows=at) for at, part in zip(groups, batch.parts, strict=True)]
        with run.drawing_from(state):
            self.grads = run.gradients(
                self._weights, replace(batch, parts=parts), self._row_weights
            )

    def pull(self, vectors: Weights, totals: Weights) -> Tensor:
        """Add the Hessian times `vectors` ``[Q, ...]`` to `totals`.

        Return ``[Q, B]``: the product of each vector with each weight's share of the gradient.
        """
        names = [name for name, grad in self.grads.items() if grad.requires_grad]
        leaves = [self._row_weights, *(self._weights[name] for name in self.grads)]

        def pull_one(*each: Tensor) -> tuple[Tensor, ...]:
            grads = [self.grads[name] for name in names]
            return torch.autograd.grad(grads, leaves, each, True, materialize_grads=True)

        def pull_all() -> Iterable[Tensor]:
            given = [vectors[name] for name in names]
            # Some derivatives cannot be vectorised, such as max pooling's.
            with attempt(RuntimeError), warnings.catch_warnings():
                warnings.filterwarnings("ignore", "There is a performance drop")
                return torch.vmap(pull_one)(*given)
            return map(torch.stack, zip(*map(pull_one, *given), strict=True))

        scores, *products = self._run.holding(self._weights, pull_all)
        for name, product in zip(self.grads, products, strict=True):
            totals[name].add_(product)
        return scores


class ReversePass:
    """Plans for runs like `run`, by trying its largest batch. Use it in `twice_differentiable`.

    One step's graph and working copies come out of the budget first. Of the rest, half is for the
    derivatives of a block of queries, a quarter for the kept states, and a quarter for what a step
    makes for one chunk of the block.

    Attributes
    ----------
    block_size : int
        The most queries that `scores` may be given.
    """

    def __init__(self, run: FixedRun, budget: Budget, batch_size: int | None) -> None:
        batch = max(run.batches(), key=lambda batch: _bytes(batch.parts))
        ones, saved = torch.ones(len(run.data), device=run.device), {}

        def note(tensor: Tensor) -> Tensor:
            saved[tensor.untyped_storage().data_ptr()] = tensor.nbytes
            return tensor.detach()

        state = run.step(run.start(), batch, ones)
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            Hessian(run, state, batch)
        for weight in chain(state.weights.values(), run.parameters()):
            saved.pop(weight.untyped_storage().data_ptr(), None)
        graph, adjoint = sum(saved.values()), _bytes([state.weights, state.moments])
        slot = adjoint + _bytes([batch.parts, batch.changes, state.random])
        step, work = 2 * graph + 6 * slot, graph + 2 * adjoint
        budget.require(
            step + 4 * max(2 * slot, work),
            "one step of training",
            "train with a smaller batch_size or with fewer layers unfrozen",
        )
        _require_second_derivatives(Hessian(run, state, batch))
        quarter = (budget.bytes - step) // 4
        self.block_size, self._slots = 2 * quarter // adjoint, quarter // slot
        on_cpu = max(_CPU_CHUNK_BYTES // work, _LEAST_CHUNK)
        suited = on_cpu if run.device.type == "cpu" else quarter
        self._chunk = min(quarter // work, batch_size or suited)

    def scores(
        self, run: FixedRun, size: int, gradients: Callable[[Weights, slice], Weights], tokens: int
    ) -> Tensor:
        """Return ``[size, N, tokens or 1]``: each query's derivative in each `Hessian` weight.

        ``gradients(weights, queries)`` gives theirs in the final weights, ``[Q, ...]`` by name.
        """
        # Once glibc has freed a block this large, it reuses smaller ones and maps no fresh pages.
        torch.empty(2**25 - 2**12, dtype=torch.uint8)
        chunks, ones = even_spans(size, self._chunk), torch.ones(len(run.data), device=run.device)
        with progress("Unrolling", run.steps) as advance:
            for state, batch in backwards(run, self._slots):
                if batch.number == run.steps - 1:
                    final = run.step(state, batch, ones).weights
                    adjoints = [
                        {name: {WEIGHT: x} for name, x in gradients(final, chunk).items()}
                        for chunk in chunks
                    ]
                    scores = next(iter(final.values())).new_zeros(
                        len(run.data) * (tokens or 1), size
                    )
                hessian = Hessian(run, state, batch, tokens)
                update = OptimizerStep(run, state, batch, hessian.grads)
                for chunk, adjoint in zip(chunks, adjoints, strict=True):
                    vectors = update.pull(adjoint)
                    found = hessian.pull(vectors, {n: x[WEIGHT] for n, x in adjoint.items()})
                    scores[:, chunk].index_add_(0, hessian.columns, found.T)
                    del vectors
                del hessian, update  # before the next are made
                advance(1)
        return scores.T.unflatten(1, (len(run.data), -1)).cpu()


def _require_second_derivatives(hessian: Hessian) -> None:
    # Each parameter counts alike, so that a faint one cannot hide.
    squares = {name: float(grad.detach().square().sum()) for name, grad in hessian.grads.items()}
    least = 1e-6 * sum(squares.values()) or 1.0
    vectors = {n: g.detach()[None] / max(squares[n], least) for n, g in hessian.grads.items()}
    totals = {name: torch.zeros_like(vector) for name, vector in vectors.items()}
    # The rows' shares add up to the gradient, unless autograd has skipped a layer in silence.
    shares, whole = hessian.pull(vectors, totals), sum(x / max(x, least) for x in squares.values())
    if abs(float(shares.sum()) - whole) > 0.01 * whole:
        raise RuntimeError("a second derivative is not implemented, or wrong.")


def _bytes(tree: Any) -> int:
    return sum(leaf.nbytes for leaf in tree_leaves(tree) if isinstance(leaf, Tensor))


def backwards(run: FixedRun, slots: int) -> Iterator[tuple[State, Batch]]:
    """Yield the state before each step, and its batch. At most `slots` pairs are kept, two or more.

    If not all fit, the others are replayed from those kept, which are spaced as in Griewank's
    binomial checkpointing: 50 slots reverse 20,000 steps and take none more than three times.
    """
    ones = torch.ones(len(run.data), device=run.device)
    kept, end = [(run.start(), next(run.batches()))], run.steps
    while kept:
        state, batch = kept[-1]
        following = run.batches(batch)
        with repeatable(run.device):
            while (left := end - state.steps) > 1:
                for after in islice(following, _stride(left, slots - len(kept))):
                    state, batch = run.step(state, batch, ones), after
                kept.append((state, batch))
        yield kept.pop()
        end -= 1


def _stride(steps: int, free: int) -> int:
    """Return how far to go before the next state is kept, with `free` slots for `steps` steps."""
    repeats = next(r for r in count(1) if math.comb(free + r, r) >= steps)
    return max(1, steps - math.comb(free - 1 + repeats, repeats))
