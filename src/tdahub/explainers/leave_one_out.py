"""Attribution by taking each example out of the prompt."""

from typing import Any

import torch
from torch import Tensor, nn

from tdahub.data.batches import Inputs
from tdahub.errors import ExplainerError
from tdahub.evaluators.in_context import InContextModel
from tdahub.explainers.base import Checkpoints, Explainer, LoadCheckpoint, reads_queries


class LeaveOneOut(Explainer):
    """The measurement with all ``N`` examples in the prompt, less that with one left out.

    It takes ``N + 1`` calls of the benchmark's evaluator a query, and applies to in-context
    benchmarks alone.
    """

    # All queries at once: they share each prompt, and their requests are counted together.
    query_block_size = 4096

    def __init__(
        self,
        model: nn.Module,
        train_dataset: Any,
        checkpoints: Checkpoints = None,
        checkpoints_load_func: LoadCheckpoint | None = None,
    ) -> None:
        super().__init__(model, train_dataset, checkpoints, checkpoints_load_func)
        if not isinstance(model, InContextModel):
            raise ExplainerError(
                "LeaveOneOut takes examples out of a prompt, and this model was trained on them. "
                "Use it on an in_context_datamodeling benchmark; Influence approximates it here."
            )
        self._outcomes = model.outcomes

    @reads_queries
    def explain(self, test_data: Inputs, targets: Tensor) -> Tensor:
        size = len(self.train_dataset)
        # The last row leaves nothing out.
        outcomes = self._outcomes(~torch.eye(size + 1, size, dtype=torch.bool), test_data, targets)
        return (outcomes[-1] - outcomes[:-1]).T
