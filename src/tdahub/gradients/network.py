"""An explainer's own copy of a model, and the activations of its layers."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from tdahub.data.batches import Inputs, take
from tdahub.errors import ConfigError, ExplainerError, suggest
from tdahub.gradients.plain_run import Watch, end_autocast, full_precision, plain_run
from tdahub.models.calling import logits_of
from tdahub.models.isolation import isolated

Layers = str | Sequence[str] | None


class Network:
    """A copy of `model` in eval mode, in float32 at least, so the original is left as found.

    With a `dataset`, a few of its inputs become `sample`, and the model is tried on them.

    Attributes
    ----------
    rows : Dataset
        `dataset`, in the order that it is best read in.
    sample_outputs, sample_targets : Tensor
        Of `sample`. The outputs have the shape that the model gives them.
    by_token : bool
        Whether `logits` has a row for each token that is predicted, and not one for each example.
    """

    generates = by_token = False

    def __init__(self, model: nn.Module, dataset: Any = None) -> None:
        with torch.inference_mode(False), full_precision():
            self.model = isolated(model).eval()
            floats = [
                t for t in chain(model.parameters(), model.buffers()) if t.is_floating_point()
            ]
            first = floats[0] if floats else torch.empty(0)
            self.device = first.device
            self.dtype = torch.promote_types(first.dtype, torch.float32)
            # Unlike `to`, these leave complex weights whole.
            (self.model.double if self.dtype == torch.float64 else self.model.float)()
            if dataset is not None:
                self.rows = dataset
                self.sample, self.sample_targets = self._sample(dataset)
                self._try_sample(model)

    def _sample(self, dataset: Any) -> tuple[Inputs, Tensor]:
        if not len(dataset):
            raise ExplainerError("train_dataset is empty, so there is nothing to attribute to.")
        return take(dataset, torch.tensor([0, len(dataset) // 2, len(dataset) - 1]))

    @torch.no_grad()
    def _try_sample(self, original: nn.Module) -> None:
        self._watch_sample(original)
        require_finite(logits := _flat(self.sample_outputs))
        alone = [self.logits(self.row(self.sample, i)) for i in range(count_rows(self.sample))]
        if not self._matches(torch.cat(alone)):
            raise ExplainerError(
                "In eval mode, the model's output for an example is random or depends on the rest "
                "of its batch, so no attribution is defined. Look for dropout that is always on, "
                "BatchNorm without running statistics, or padding that is not masked."
            )
        if self.device.type == "cpu":
            self._try_channels_last(logits)

    def _watch_sample(self, original: nn.Module) -> None:
        own = set(self.model.parameters())
        with Watch({id(p): n for n, p in original.named_parameters() if p not in own}) as watch:
            try:
                self.sample_outputs = self._outputs(self.sample)
            except RuntimeError as error:
                if isinstance(error, torch.OutOfMemoryError) or not torch.is_tensor(self.sample):
                    raise
                raise ExplainerError(
                    f"The model cannot read rows of shape {list(self.sample.shape[1:])}: {error}. "
                    "Give only the columns that it was trained on, prepared as they were then."
                ) from error
        if watch.used:
            raise ExplainerError(
                f"An explainer works on a copy of the model, and this one's copy still uses the "
                f"original's {watch.used[0]}. Make forward and its hooks reach weights through "
                "self, not through a global, a class attribute or a weak reference."
            )
        if watch.autocasts:
            end_autocast(self.model)

    def _matches(self, alone: Tensor) -> bool:
        """Whether the sample's rows have the same logits together as `alone`."""
        return agree(alone, _flat(self.sample_outputs))

    def _try_channels_last(self, logits: Tensor) -> None:
        """Convolutions and pooling are much quicker so, but a model that calls `view` fails."""
        weights = [m.weight for m in self.model.modules() if isinstance(m, nn.Conv2d)]
        originals = [weight.data for weight in weights]
        for weight in weights:
            weight.data = weight.data.to(memory_format=torch.channels_last)
        with suppress(RuntimeError):
            if not weights or agree(self.logits(self.sample), logits):
                return
        for weight, original in zip(weights, originals, strict=True):
            weight.data = original

    def batch(self, inputs: Inputs, targets: Any) -> Inputs:
        """Return what `logits` and `activations` take."""
        return inputs

    def row(self, inputs: Inputs, index: int) -> Inputs:
        """Return one example as a batch of its own."""
        return rows_of(inputs, slice(index, index + 1))

    def queries(self, inputs: Inputs, targets: Any) -> tuple[Inputs, Any, Tensor | None]:
        """Return the queries in the order that they are best run in, and where each now is."""
        return inputs, targets, None

    def restored(self, scores: Tensor, places: Tensor | None = None) -> Tensor:
        """Return scores ``[..., N]`` of `rows`, and of `queries`, in the caller's order."""
        return scores

    def batches(self, most: int, inputs: Inputs | None = None) -> list[slice]:
        """Cut `rows`, or the `queries` given, into passes without gradients."""
        return even_spans(len(self.rows) if inputs is None else count_rows(inputs), most)

    def prepare(self, inputs: Inputs) -> Inputs:
        """Return a copy of `inputs` for this model, which may change them in place."""
        if not isinstance(inputs, Tensor):
            return {name: self.prepared(tensor) for name, tensor in inputs.items()}
        return self.prepared(inputs)

    def prepared(self, tensor: Tensor) -> Tensor:
        dtype = self.dtype if tensor.is_floating_point() else tensor.dtype
        return tensor.detach().to(self.device, dtype, copy=True)

    def logits(self, inputs: Inputs) -> Tensor:
        """Return the model's outputs, flattened to ``[B, C]``."""
        return _flat(self._outputs(inputs))

    @plain_run()
    def _outputs(self, inputs: Inputs) -> Tensor:
        outputs, size = logits_of(self.model, self.prepare(inputs)), count_rows(inputs)
        if not isinstance(outputs, Tensor):
            raise ExplainerError(
                f"The model must return logits, not a {type(outputs).__name__}. They may be the "
                "'logits' of a dict or an object; or else wrap it in a module that picks them out."
            )
        if size == 1 and outputs.shape[:1] != (1,):  # the model ends in squeeze()
            outputs = outputs[None]
        if outputs.shape[:1] != (size,):
            raise ExplainerError(
                f"Expected logits [{size}, C], or other outputs for each of {size} inputs, but the "
                f"model returned {list(outputs.shape)}."
            )
        return outputs

    def modules(self, layers: str | Sequence[str]) -> list[nn.Module]:
        """Return the modules of these names."""
        known = dict(self.model.named_modules(remove_duplicate=False))
        names = list(layers) if isinstance(layers, list | tuple) else [layers]
        if not names:
            raise ExplainerError("layers is empty. Name at least one, or pass None.")
        for name in names:
            if not isinstance(name, str) or name not in known:
                raise ExplainerError(
                    f"The model has no layer {name!r}. {suggest(name, filter(None, known))}"
                )
        return [known[str(name)] for name in names]

    def last_linear(self, advice: str) -> nn.Linear:
        """Return the linear layer that runs last, which need not be the one defined last."""
        called: list[nn.Linear] = []
        linears = [module for module in self.model.modules() if isinstance(module, nn.Linear)]
        hooks = [m.register_forward_hook(lambda m, *_: called.append(m)) for m in linears]
        self._run(self.sample, hooks)
        if not called:
            raise ExplainerError(f"The model calls no nn.Linear to take features from. {advice}")
        return called[-1]

    def activations(
        self, inputs: Inputs, modules: Sequence[nn.Module], *, entering: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Return what last left (or entered) `modules`, as ``[B, D]``, and the logits."""
        seen: dict[nn.Module, Tensor] = {}

        def record(module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
            value = (*args, *kwargs.values()) if entering else output
            # The copy is safe from a later in-place activation.
            seen[module] = (value if isinstance(value, Tensor) else value[0]).clone()

        hooks = [module.register_forward_hook(record, with_kwargs=True) for module in modules]
        logits = self._run(inputs, hooks)
        require_called(self.model, seen, modules, len(logits))
        return torch.cat([seen[m][..., None].flatten(1) for m in modules], 1), logits

    @full_precision()
    def _run(self, inputs: Inputs, hooks: Sequence[Any]) -> Tensor:
        try:
            with torch.no_grad():
                return self.logits(inputs)
        finally:
            for hook in hooks:
                hook.remove()


@contextmanager
def as_explainer_error() -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise ExplainerError(str(error)) from error


def _flat(outputs: Tensor) -> Tensor:
    return outputs if outputs.ndim == 2 else outputs[..., None].flatten(1)


def require_called(
    model: nn.Module, seen: dict[nn.Module, Tensor], modules: Sequence[nn.Module], size: int
) -> None:
    for name, module in model.named_modules():
        if module in modules and (module not in seen or len(seen[module]) != size):
            raise ExplainerError(
                f"The layer {name!r} is not called, or its activations do not have one row an "
                "example. Choose another."
            )


def require_finite(logits: Tensor) -> None:
    # The extremes show any NaN too, and take a fraction of the time on a large vocabulary.
    if logits.numel() and not (logits.amax().isfinite() and logits.amin().isfinite()):
        raise ExplainerError("The model's outputs are not finite. Check its weights and inputs.")


def in_float64(tensor: Tensor) -> Tensor:
    """Return `tensor` in float64, and on the CPU if its device has none, as Apple's has not."""
    return (tensor.cpu() if tensor.device.type == "mps" else tensor).double()


def agree(found: Tensor, expected: Tensor) -> bool:
    """Whether two results differ by rounding alone, a GPU's reduced precision included."""
    return bool((found - expected).norm() <= 5e-3 * expected.norm())


def rows_of(inputs: Inputs, rows: slice | None) -> Inputs:
    if isinstance(inputs, Tensor):
        return inputs[rows]
    return {name: tensor[rows] for name, tensor in inputs.items()}


def even_spans(total: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, total)) for start in range(0, total, size)]


def count_rows(inputs: Inputs) -> int:
    return len(inputs if isinstance(inputs, Tensor) else next(iter(inputs.values())))
