"""Training by a function of the user's, and the checks that it did what a benchmark assumes."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from tdahub._randomness import seeded
from tdahub.data.examples import Examples
from tdahub.data.given.signature import Signature
from tdahub.errors import ConfigError
from tdahub.models.lora import is_merged
from tdahub.objectives.base import FullObjective
from tdahub.store.tensors import hash_tensors
from tdahub.training.lent_rows import LentRows
from tdahub.training.predict import check_fit
from tdahub.training.repeatable import repeatable
from tdahub.training.single import DivergenceError, converged

TrainFn = Callable[[nn.Module, Any, int], object]

# A mark on the layers themselves, so that it reaches the processes that retrain.
_RETURNED = "_tdahub_returned"
_ADAPTERS = (
    "Attributions are taken in the weights that were trained, so add any adapter in model= or "
    "with the card's `lora`, and call neither merge_and_unload() nor merge_adapter()."
)
_ROWS = (
    "tdahub: train_fn's dataset holds (input, label) pairs, which dataset.collate batches. A "
    "transformers Trainer needs train_dataset=dataset.as_dicts(), data_collator=dataset.collate."
)


def train_by(
    train_fn: TrainFn,
    model: nn.Module,
    data: Examples,
    seed: int,
    device: torch.device,
    objective: FullObjective | None = None,
) -> None:
    """Have `train_fn` train `model`, in place or by returning one like it, under `seed`."""
    check_fit(model.to(device), data, objective=objective)
    before = _hashes(model)
    trainable = [weight for weight in model.parameters() if weight.requires_grad]
    at_first_read: dict[str, str] = {}
    input_name = getattr(model, "main_input_name", [*Signature(model).positional, "input"][0])
    rows = LentRows(data, input_name, lambda: at_first_read.update(_hashes(model)))
    seed %= 2**32  # NumPy takes no more
    with (
        _at_its_own_precision(model),
        seeded(seed, device),
        repeatable(device),
        torch.enable_grad(),
        _optimized() as stepped,
    ):
        try:
            returned = train_fn(model.train(), rows, seed)
        except Exception as error:
            error.add_note(_ROWS)
            raise
        if dict(model.named_parameters()).keys() != before.keys():
            raise ConfigError(f"train_fn added weights to the model, or removed some. {_ADAPTERS}")
        if is_merged(model):
            raise ConfigError(f"train_fn merged the model's adapter. {_ADAPTERS}")
        if isinstance(returned, nn.Module):
            stepped -= {*returned.parameters()}
            _take_over(model, returned)
    model.to(device).eval().zero_grad()
    if not converged(model, 0):
        raise DivergenceError("train_fn left weights that are NaN or infinite. Lower its rate.")
    after = _hashes(model)
    if not (changed := {name for name in before if before[name] != after[name]}):
        raise ConfigError(
            "train_fn left the model's weights as they were. It must train the model that it is "
            "given, or return the trained one."
        )
    _require_read(rows, too_late=at_first_read == after)
    frozen = {name for name, weight in model.named_parameters() if not weight.requires_grad}
    if (merged := changed & frozen) and stepped - {*model.parameters()}:
        raise ConfigError(
            "train_fn trained weights that are no longer in the model, and merged them into "
            f"{min(merged)}. {_ADAPTERS}"
        )
    if frozen == before.keys():  # for inference, as an average of weights often is
        for weight in trainable:
            weight.requires_grad_()
    _point_out_untrained(model, changed)


def _hashes(model: nn.Module) -> dict[str, str]:
    return {name: hash_tensors({name: weight}) for name, weight in model.named_parameters()}


@contextmanager
def _optimized() -> Iterator[set[Tensor]]:
    """Yield a set that gathers the weights of every optimizer that takes a step."""
    weights: set[Tensor] = set()

    def note(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        weights.update(weight for group in optimizer.param_groups for weight in group["params"])

    with register_optimizer_step_post_hook(note):
        yield weights


@contextmanager
def _at_its_own_precision(model: nn.Module) -> Iterator[None]:
    """Undo what mixed precision leaves behind: a wrapped `forward`, and narrowed weights."""
    forward = {name: value for name, value in vars(model).items() if name == "forward"}
    types = {name: tensor.dtype for name, tensor in _tensors(model).items()}
    yield
    for name in ("forward", "_original_forward"):
        vars(model).pop(name, None)
    vars(model).update(forward)
    for name, tensor in _tensors(model).items():
        tensor.data = tensor.data.to(types.get(name, tensor.dtype))


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}


def _take_over(model: nn.Module, returned: nn.Module) -> None:
    """Give `model` the weights of `returned`, and freeze what is frozen there."""
    if {*model.parameters()} == {*returned.parameters()}:  # itself, or in a wrapper
        return
    returned = getattr(returned, "_orig_mod", returned)
    for layer in returned.modules():
        if any(weight.requires_grad for weight in layer.parameters(recurse=False)):
            if _RETURNED in vars(layer):
                raise ConfigError(
                    "train_fn returned a model that an earlier call had trained, so each run would "
                    "go on from the last. Train the `model` argument, and not a global one."
                )
            vars(layer)[_RETURNED] = True
    try:
        model.load_state_dict(returned.state_dict())
    except RuntimeError as error:
        raise ConfigError(
            f"train_fn returned another kind of model than it was given. {_ADAPTERS} {error}"
        ) from error
    theirs = dict(returned.named_parameters(remove_duplicate=False))
    for name, weight in model.named_parameters():
        weight.requires_grad_(theirs[name].requires_grad)


def _require_read(rows: LentRows, too_late: bool) -> None:
    if too_late or rows.read.sum() < min(2, len(rows)):
        raise ConfigError(
            "train_fn changed the model's weights without training on its `dataset`. A benchmark "
            "passes rows with planted changes, or a subset, so make the DataLoader from that "
            "argument. For a model that is trained already, pass checkpoints= instead."
        )
    if 2 * rows.read_to_train.sum() < len(rows):
        warnings.warn(
            "train_fn read under half of the rows in its `dataset` with gradients on. Check that "
            "it trains on that argument and no other, and for long enough to see every row.",
            stacklevel=2,
        )


def _point_out_untrained(model: nn.Module, changed: set[str]) -> None:
    """Explainers differentiate the trainable weights, so those should be the trained ones."""
    sizes = {name: w.numel() for name, w in model.named_parameters() if w.requires_grad}
    trained, total = sum(sizes.get(name, 0) for name in changed), sum(sizes.values())
    if 2 * trained < total:
        warnings.warn(
            f"train_fn changed {trained:,} of the model's {total:,} trainable parameters, and "
            "explainers will differentiate them all. Freeze the others with requires_grad_(False).",
            stacklevel=2,
        )
