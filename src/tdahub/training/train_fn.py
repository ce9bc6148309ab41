"""Training by a function of the user's. `reproduction` checks what it does with its rows."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import Dataset

from tdahub._randomness import seeded
from tdahub.data.examples import Examples
from tdahub.data.signature import Signature
from tdahub.data.text.padding import collate
from tdahub.errors import ConfigError
from tdahub.models.lora import is_merged
from tdahub.objectives.base import FullObjective
from tdahub.store.tensors import hash_tensors
from tdahub.training.devices import repeatable
from tdahub.training.predict import check_fit
from tdahub.training.single import DivergenceError, is_finite

TrainFn = Callable[[nn.Module, Any, int], object]

_ADAPTERS = (
    "Attributions are taken in the weights that were trained, so add any adapter in model= or "
    "with the card's `lora`, and call neither merge_and_unload() nor merge_adapter()."
)
_ROWS = (
    "tdahub: train_fn's dataset holds (input, label) pairs, which dataset.collate batches. A "
    "transformers Trainer needs train_dataset=dataset.as_dicts(), data_collator=dataset.collate."
)


class TrainingRows(Dataset[Any]):
    """What a `train_fn` gets: ``(input, label)`` pairs, with the other attributes of `rows`.

    `input_name` is what the model calls a tensor input.
    """

    def __init__(self, rows: Examples, input_name: str, dicts: bool = False) -> None:
        self._rows, self._input_name, self._dicts = rows, input_name, dicts

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> Any:
        inputs, label = self._rows[index]
        if not self._dicts:
            return inputs, label
        named = inputs if isinstance(inputs, Mapping) else {self._input_name: inputs}
        return {**named, "labels": label}

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._rows, name)

    def as_dicts(self) -> "TrainingRows":
        """Return these rows as a `transformers.Trainer` reads them: the inputs, and ``labels``."""
        return TrainingRows(self._rows, self._input_name, dicts=True)

    def collate(self, items: Sequence[Any]) -> Any:
        """Make a batch of pairs, or of `as_dicts` rows. Text is padded."""
        stack = getattr(self._rows, "collate", collate)
        if not isinstance(items[0], Mapping):
            return stack(items)
        pairs = [({k: x for k, x in row.items() if k != "labels"}, row["labels"]) for row in items]
        inputs, labels = stack(pairs)
        return {**inputs, "labels": labels}


def train_by(
    train_fn: TrainFn,
    model: nn.Module,
    data: Examples,
    seed: int,
    device: torch.device,
    objective: FullObjective | None = None,
) -> None:
    """Have `train_fn` train `model`, in place or by returning one like it, under `seed`.

    Afterwards the trainable weights are those that it trained, as explainers differentiate these.
    """
    check_fit(model.to(device), data, objective=objective)
    before = _hashes(model)
    trainable = _trainable(model)
    input_name = getattr(model, "main_input_name", [*Signature(model).positional, "input"][0])
    rows = TrainingRows(data, input_name)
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
    if not is_finite(model.parameters()):
        raise DivergenceError("train_fn left weights that are NaN or infinite. Lower its rate.")
    after = _hashes(model)
    if not (changed := {name for name in before if before[name] != after[name]}):
        raise ConfigError(
            "train_fn left the model's weights as they were. It must train the model that it is "
            "given, or return the trained one."
        )
    if (merged := changed - _trainable(model)) and stepped - {*model.parameters()}:
        raise ConfigError(
            "train_fn trained weights that are no longer in the model, and merged them into "
            f"{min(merged)}. {_ADAPTERS}"
        )
    # A function may freeze the whole model for inference, as an average of weights often is.
    trained = changed & (_trainable(model) or trainable)
    for name, weight in model.named_parameters():
        weight.requires_grad_(name in trained)


def _trainable(model: nn.Module) -> set[str]:
    return {name for name, weight in model.named_parameters() if weight.requires_grad}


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
    try:
        model.load_state_dict(returned.state_dict())
    except RuntimeError as error:
        raise ConfigError(
            f"train_fn returned another kind of model than it was given. {_ADAPTERS} {error}"
        ) from error
    theirs = dict(returned.named_parameters(remove_duplicate=False))
    for name, weight in model.named_parameters():
        weight.requires_grad_(theirs[name].requires_grad)
