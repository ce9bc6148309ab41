"""Fact tracing by effect: does one more step on the top rows make the answer likelier?"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from pydantic import Field
from torch import Tensor, nn

from tdahub._progress import progress
from tdahub.benchmarks.core.registry import register_task
from tdahub.benchmarks.core.rows import Queries
from tdahub.benchmarks.core.stages import Built
from tdahub.benchmarks.tasks.fact_tracing import TopArgs, TopTracing
from tdahub.data.batches import to_device
from tdahub.data.examples import Examples
from tdahub.metrics import TaskType
from tdahub.metrics.truth import StepTruth
from tdahub.models.generation import answer_log_probs
from tdahub.training.devices import repeatable
from tdahub.training.frozen import FrozenLayers


class Steps:
    """Takes steps of plain gradient descent on `model`, which nothing else may use.

    Every row runs alone, so a rise does not depend on what else was asked for, and can be kept.
    """

    def __init__(self, model: nn.Module, train: Examples, pool: Examples, step_size: float) -> None:
        self._model, self._train, self._step_size = model.eval(), train, step_size
        self._device = next(model.parameters()).device
        self._weights = [weight for weight in model.parameters() if weight.requires_grad]
        self._trained = [weight.detach().clone() for weight in self._weights]
        self._frozen = FrozenLayers(model, pool)
        self._pool = self._frozen.run_once(pool)
        self._before: dict[int, float] = {}
        self._after: dict[tuple[int, int], float] = {}

    def rises(self, queries: Tensor, rows: Tensor) -> Tensor:
        """Return ``[P]``: how a step on each of `rows` raises the probability of that query."""
        pairs = list(zip(queries.tolist(), rows.tolist(), strict=True))
        askers = defaultdict(list)
        for query, row in sorted(set(pairs) - self._after.keys()):
            askers[row].append(query)
        with repeatable(self._device), progress("Tail-patching", len(askers)) as advance:
            for query in set(queries.tolist()) - self._before.keys():
                self._before[query] = self._probability(query)
            for row, asking in askers.items():
                with self._stepped(row):
                    self._after |= {(query, row): self._probability(query) for query in asking}
                advance(1)
        rises = [self._after[query, row] - self._before[query] for query, row in pairs]
        return torch.tensor(rises, dtype=torch.float64)

    @contextmanager
    def _stepped(self, row: int) -> Iterator[None]:
        with torch.inference_mode(False), torch.enable_grad():
            log_prob = self._log_prob(self._train, row)
            gradients = torch.autograd.grad(log_prob, self._weights, materialize_grads=True)
        try:
            for weight, gradient in zip(self._weights, gradients, strict=True):
                weight.data.add_(gradient, alpha=self._step_size)
            yield
        finally:
            # Copied back: subtracting the step again would leave its rounding behind.
            for weight, trained in zip(self._weights, self._trained, strict=True):
                weight.data.copy_(trained)

    @torch.no_grad()
    def _probability(self, query: int) -> float:
        return self._log_prob(self._pool, query).cpu().double().exp().item()

    def _log_prob(self, data: Examples, row: int) -> Tensor:
        batch, targets = data.take(torch.tensor([row]))
        with self._frozen.skipped(to_device(batch, self._device)) as inputs:
            return answer_log_probs(self._model, inputs, targets.to(self._device))[0]


class _TailPatchArgs(TopArgs):
    step_size: float = Field(3e-3, gt=0, allow_inf_nan=False, description="of gradient descent")


@register_task
class TailPatchTask(TopTracing[_TailPatchArgs]):
    name = TaskType.TAIL_PATCH
    label = "tail-patch"
    summary = "The mean rise in the answer's probability after one step on each of the top k rows."
    args_type = _TailPatchArgs

    def ground_truth(self, built: Built, queries: Queries) -> StepTruth:
        """Return the rows that state each query's fact, with the means to take steps."""

        def rises(asked: Tensor, rows: Tensor) -> Tensor:
            return built.once(self._steps).rises(asked, rows)

        relevant = super().ground_truth(built, queries).relevant
        return StepTruth(relevant, query_ids=queries.ids, rises=rises)

    def _steps(self, built: Built) -> Steps:
        with torch.inference_mode(False):
            return Steps(built.model(), built.data.train, built.data.pool, self.args.step_size)
