"""Where a reverse pass starts: the queries' gradients at the end of a run."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tdahub.data.batches import Inputs
from tdahub.gradients.caveats import caveat
from tdahub.gradients.derivatives import Derivatives
from tdahub.gradients.network import require_finite
from tdahub.training.fixed_run import FixedRun


class FinalGradients:
    """The gradients of queries in the network of `derivatives`, at weights that `load` sets."""

    def __init__(self, derivatives: Derivatives, rows: Sequence[tuple[Inputs, Tensor]]) -> None:
        """Each of `rows` is the inputs and the targets of one query, as a batch."""
        self._derivatives, self._rows = derivatives, rows
        self._weights: dict[str, Tensor] = {}

    def __len__(self) -> int:
        return len(self._rows)

    def load(self, run: FixedRun, final: Mapping[str, Tensor]) -> None:
        model = self._derivatives.network.model
        model.load_state_dict(run.model.state_dict())  # frozen layers are the run's own too
        for name, weight in final.items():
            self._weights[name] = model.get_parameter(name).requires_grad_()
            self._weights[name].detach().copy_(weight)

    def gradients(self, chunk: slice) -> tuple[dict[str, Tensor], Tensor]:
        """Return the gradients ``[Q, ...]`` along the output gradients, and their lengths."""
        network, weights = self._derivatives.network, list(self._weights.values())
        found, lengths = [w.new_empty(chunk.stop - chunk.start, *w.shape) for w in weights], []
        for place, (inputs, targets) in enumerate(self._rows[chunk]):
            batch: Any = network.batch(inputs, targets)
            logits = network.logits(batch)
            labels = (batch["labels"] if network.by_token else targets).to(network.device)
            require_finite(logits)
            direction, length = self._derivatives.measure(logits.detach(), labels)
            grads = torch.autograd.grad(logits, weights, direction, materialize_grads=True)
            for matrix, grad in zip(found, grads, strict=True):
                matrix[place] = grad.to_dense()
            lengths.append(length)
        return dict(zip(self._weights, found, strict=True)), torch.cat(lengths)


@torch.no_grad()
def replay_gap(model: nn.Module, run: FixedRun, final: Mapping[str, Tensor]) -> float:
    """Return how far the replay of `run` has ended from `model`, over the way that it came."""

    def distance(weights: Mapping[str, Tensor]) -> Tensor:
        return torch.stack([(weights[name].to(w) - w).norm() for name, w in final.items()]).norm()

    return float(distance(dict(model.named_parameters())) / distance(run.start().weights))


def check_replay_gap(owner: str, gap: float) -> None:
    if gap > 0.1:
        caveat(
            f"{owner} explains a replay of training, which has ended away from the benchmark's "
            f"model by {gap:.0%} of the way that it came.",
            "Either the card's recipe did not train this model, or the run is so rough that "
            "rounding changes its course.",
        )
