"""An explainer's twin of the user's model: its weights, its precision and its checkpoints."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from tdahub._randomness import generator
from tdahub.errors import ExplainerError, suggest
from tdahub.gradients.plain_run import full_precision
from tdahub.models.isolation import isolated
from tdahub.models.layers import fuse_activations
from tdahub.training.checkpoint_files import LoadCheckpoint, load_apart
from tdahub.training.products import fast_products

Layers = str | Sequence[str] | None
_PRECISIONS = ("float32", "bfloat16")
_CHECKED_WORDS = 2**18  # in one sum of a checksum


class Twin:
    """`model` in eval mode. The weights that are not `copied` are shared with it, and frozen.

    By default the trainable weights are copied.

    Attributes
    ----------
    parameters : dict
        The trainable parameters.
    dtype : torch.dtype
        Of its outputs and gradients: float32 at least, also if it `is_narrow` and runs in bfloat16.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        precision: str | None = None,
        copied: Iterable[Tensor] | None = None,
    ) -> None:
        trainable = {weight for weight in model.parameters() if weight.requires_grad}
        own = trainable if copied is None else set(copied)
        with torch.inference_mode(False):
            self.model = isolated(model, shared=set(model.parameters()) - own)
            pairs = list(zip(self.model.parameters(), model.parameters(), strict=True))
            for ours, theirs in pairs:
                ours.requires_grad_(theirs.requires_grad and theirs in own)
            self._set_precision(precision)
        fuse_activations(self.model)
        self._evaluate()
        self.parameters = {n: p for n, p in self.model.named_parameters() if p.requires_grad}
        self._shared = [ours for ours, theirs in pairs if _is_shared(ours, theirs)]
        self._checksums = checksums(self._shared)

    def _set_precision(self, precision: str | None) -> None:
        if precision not in (None, *_PRECISIONS):
            raise ExplainerError(
                f"Unknown precision {precision!r}. {suggest(precision, _PRECISIONS)}"
            )
        model = self.model
        floats = [x for x in chain(model.parameters(), model.buffers()) if x.is_floating_point()]
        first = floats[0] if floats else torch.empty(0)
        self.device, self.dtype = first.device, torch.promote_types(first.dtype, torch.float32)
        # On a CPU, torch's recurrent layers may have no bfloat16.
        is_able = self.device.type != "cpu" or not any(
            isinstance(m, nn.RNNBase) for m in model.modules()
        )
        is_own = precision is None and is_able and any(x.dtype == torch.bfloat16 for x in floats)
        self.is_narrow = is_own or precision == "bfloat16"
        if self.is_narrow and not (is_able and self.dtype == torch.float32):
            raise ExplainerError(
                "A float64 model cannot run in bfloat16, nor can a recurrent one on a CPU. Leave "
                "out precision."
            )
        # Autocast narrows wider weights as they are used, so they are never rounded for good.
        if not self.is_narrow or first.dtype == torch.float16:
            # Unlike `to`, these leave complex weights whole.
            (model.double if self.dtype == torch.float64 else model.float)()
        for module in model.modules() if self.is_narrow else ():
            if hasattr(module, "cast_input_dtype_enabled"):  # peft would widen an adapter's inputs.
                module.cast_input_dtype_enabled = False  # type: ignore[assignment]
        is_stored_narrow = self.is_narrow and first.dtype == torch.bfloat16
        self._input_dtype = torch.bfloat16 if is_stored_narrow else self.dtype

    def _evaluate(self) -> None:
        """Set eval mode, but for recurrent layers, through which cuDNN would then not go back."""
        for module in self.model.eval().modules():
            if isinstance(module, nn.RNNBase):
                module.dropout, module.training = 0.0, True

    @contextmanager
    def running(self) -> Iterator[None]:
        """Compute in float32 at least, by the products that are quickest here."""
        with full_precision(), fast_products(self.model, bfloat16=self.is_narrow):
            yield

    def autocast(self) -> AbstractContextManager[Any]:
        if not self.is_narrow:
            return nullcontext()
        return torch.autocast(self.device.type, torch.bfloat16, cache_enabled=False)

    def load(self, checkpoint: Any, load: LoadCheckpoint | None) -> Any:
        """Load a checkpoint, or a state dict, and leave the user's weights as they were."""
        self.require_unchanged()
        before = list(map(id, self.model.parameters()))
        returned = load_apart(self.model, self._shared, checkpoint, load)
        if list(map(id, self.model.parameters())) != before:
            raise ExplainerError(
                "checkpoints_load_func replaced the model's parameters. It must copy into them, "
                "as load_state_dict does without assign=True."
            )
        self._evaluate()
        self._checksums = checksums(self._shared)
        return returned

    def require_unchanged(self) -> None:
        if checksums(self._shared) != self._checksums:
            raise ExplainerError(
                "The model's weights have changed since the explainer was made, which shares those "
                "that it does not differentiate. Make a new one, or give it a copy of the model."
            )

    def widened(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.dtype) if tensor.is_floating_point() else tensor

    def zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=self.dtype, device=self.device)

    def agree(self, found: Tensor, expected: Tensor) -> bool:
        return agree(found, expected, 5e-2 if self.is_narrow else 5e-3)


def agree(found: Tensor, expected: Tensor, tolerance: float = 5e-3) -> bool:
    """Whether two results differ by rounding alone."""
    return bool((found - expected).norm() <= tolerance * expected.norm())


def modules_of(model: nn.Module, layers: str | Sequence[str]) -> list[nn.Module]:
    """Return the modules of these names."""
    known = dict(model.named_modules(remove_duplicate=False))
    names = list(layers) if isinstance(layers, list | tuple) else [layers]
    if not names:
        raise ExplainerError("layers is empty. Name at least one, or pass None.")
    for name in names:
        if not isinstance(name, str) or name not in known:
            raise ExplainerError(
                f"The model has no layer {name!r}. {suggest(name, filter(None, known))}"
            )
    return [known[str(name)] for name in names]


def chosen_parameters(model: nn.Module, layers: Layers) -> set[Tensor]:
    """Return the trainable parameters of `layers`, or else of the whole model."""
    chosen: set[Tensor] = set()
    for module in [model] if layers is None else modules_of(model, layers):
        trainable = {p for p in module.parameters() if p.requires_grad and p.numel()}
        if not trainable:
            name = next(name for name, other in model.named_modules() if other is module)
            raise ExplainerError(
                f"{f'The layer {name!r}' if name else 'The model'} has no trainable parameter to "
                "take gradients in. Unfreeze it with requires_grad_(), or name other layers. For "
                "an adapter, pass is_trainable=True to PeftModel.from_pretrained."
            )
        chosen |= trainable
    return chosen


def _is_shared(ours: Tensor, theirs: Tensor) -> bool:
    return type(ours) is nn.Parameter and not ours.is_sparse and ours.is_set_to(theirs)


def checksums(tensors: Iterable[Tensor]) -> list[int]:
    """Return random combinations of the tensors' bits, which are taken on their device."""
    sums = []
    for tensor in tensors:
        flat = tensor.detach().to_dense().reshape(-1).contiguous()
        words = flat.as_strided([len(flat)], [1]).view(torch.uint8)
        if not (len(words) % 8 or words.storage_offset() % 8):
            words = words.view(torch.int64)
        factors = _odd_numbers(words.device)
        sums += [(part * factors[: len(part)]).sum() for part in words.split(_CHECKED_WORDS)]
    return torch.stack([x.to(sums[0].device) for x in sums]).tolist() if sums else []


@cache
def _odd_numbers(device: torch.device) -> Tensor:
    halves = torch.randint(2**62, (_CHECKED_WORDS,), generator=generator(0, "checksums"))
    return (2 * halves + 1).to(device)
