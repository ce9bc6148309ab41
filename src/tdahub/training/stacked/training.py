"""Training of several models in one pass, each on its own rows and under its own seed."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from tdahub.config.training import Training
from tdahub.data.examples import Examples
from tdahub.models.lenet import LeNet
from tdahub.objectives.base import FullObjective
from tdahub.training.batches import epoch_batches, noise_seed, resident
from tdahub.training.optimization import Optimization
from tdahub.training.predict import check_fit, predict
from tdahub.training.repeatable import repeatable
from tdahub.training.single import converged
from tdahub.training.stacked.models import Stack

# Few enough images that a stack of LeNets stays in the cache.
_PREDICTED_ROWS = 64


def train_stack(
    models: Sequence[nn.Module],
    data: Examples,
    rows: Tensor,
    recipe: Training,
    seeds: Sequence[int],
    *,
    device: str | torch.device = "cpu",
    objective: FullObjective | None = None,
) -> list[bool]:
    """Train `models` in place, and return for each whether it converged.

    Model ``k`` takes the steps of ``train_model`` on the examples ``rows[k]`` under ``seeds[k]``.
    The optimizers work element by element, so one optimizer serves the whole stack.
    """
    device = torch.device(device)
    size, count = rows.shape
    generators = [torch.Generator(device).manual_seed(noise_seed(seed)) for seed in seeds]
    stack = Stack([model.to(device).eval() for model in models], generators)
    objective = objective or check_fit(models[0], data)
    data, rows = resident(data, device), rows.to(device)
    with repeatable(device), torch.enable_grad():
        optimization = Optimization(stack.parameters(), recipe, count)
        untrained = None
        for epoch in range(1, recipe.epochs + 1):
            totals = torch.zeros(size, device=device)
            for places in epoch_batches(count, recipe, seeds, epoch, device):
                batch = rows.gather(1, places)
                inputs, labels = data.take(batch.flatten())
                outputs = stack(inputs.unflatten(0, batch.shape))
                losses = objective.stacked_losses(outputs, labels.unflatten(0, batch.shape))
                untrained = losses.detach() if untrained is None else untrained
                optimization.step(losses.sum())
                totals.add_(losses.detach(), alpha=batch.shape[1] / count)
            optimization.end_epoch()
    stack.write_back()
    assert untrained is not None
    return list(map(converged, models, totals.tolist(), untrained.tolist()))


def predict_each(models: Sequence[nn.Module], data: Examples, objective: FullObjective) -> Tensor:
    """Return ``[K, N, ...]``, as `predict` would. Only LeNets gain by running as a stack."""
    if len(models) == 1 or type(models[0]) is not LeNet:
        return torch.stack([predict(model, data, objective) for model in models])
    stack, device = Stack(models, []), next(models[0].parameters()).device
    batches = (data.take(rows)[0] for rows in torch.arange(len(data)).split(_PREDICTED_ROWS))
    with repeatable(device), torch.no_grad():
        return torch.cat([stack(inputs[None].to(device)).cpu() for inputs in batches], 1)
