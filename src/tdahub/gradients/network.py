"""How a model is called on rows of a data set, and the activations of its layers."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from tdahub._progress import progress
from tdahub.data.batches import Inputs, take
from tdahub.errors import ConfigError, ExplainerError
from tdahub.gradients.factors import worth_factoring
from tdahub.gradients.plain_run import (
    Watch,
    end_autocast,
    end_fused_attention,
    full_precision,
    plain_run,
)
from tdahub.gradients.twin import Twin
from tdahub.models.calling import logits_of
from tdahub.training.devices import attempt, is_out_of_memory

# On a CPU, a pass is quickest while the inputs of its layers stay in the cache.
_CPU_INPUT_BYTES = 2**21


class Network(Twin):
    """The twin, tried on a few of the `dataset`'s inputs, which become `sample`.

    A subclass answers for rows of unequal lengths.

    Attributes
    ----------
    rows, order, row_sizes
        `dataset` in the order that it is best read in, the rows' indices in it, and their `sizes`.
    sample_outputs, sample_targets : Tensor
        Of `sample`. The outputs have the shape that the model gives them.
    by_token : bool
        Whether `logits` has a row for each token that is predicted, and not one for each example.
    """

    generates = by_token = copies_embeddings = False
    has_equal_rows = True
    head: Tensor | None = None  # the weight of a language model's head

    def __init__(self, model: nn.Module, dataset: Any = None, **options: Any) -> None:
        super().__init__(model, **options)
        if dataset is not None:
            with torch.inference_mode(False), full_precision():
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
        foreign = {id(weight): name for name, weight in original.named_parameters()}
        with Watch(foreign, exact=not self.is_narrow) as watch:
            try:
                self.sample_outputs = self._run_model(self.sample)
            except TypeError as error:
                raise ExplainerError(
                    f"The model cannot be called on a row alone: {error}. A denoiser needs one of "
                    "tdahub's own gradient methods, such as KernelTRAK, and objective='diffusion'."
                ) from error
            except RuntimeError as error:
                if is_out_of_memory(error) or not torch.is_tensor(self.sample):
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
        if watch.has_large_logits:
            end_fused_attention(self.model)

    def _matches(self, alone: Tensor) -> bool:
        """Whether the sample's rows have the same logits together as `alone`."""
        return self.agree(alone, _flat(self.sample_outputs))

    def _try_channels_last(self, logits: Tensor) -> None:
        """Convolutions and pooling are much quicker so, but a model that calls `view` fails."""
        filters = (m.weight for m in self.model.modules() if isinstance(m, nn.Conv2d))
        weights = [weight for weight in filters if weight.requires_grad]
        originals = [weight.data for weight in weights]
        for weight in weights:
            weight.data = weight.data.to(memory_format=torch.channels_last)
        with attempt(RuntimeError):
            if not weights or self.agree(self.logits(self.sample), logits):
                return
        for weight, original in zip(weights, originals, strict=True):
            weight.data = original

    def labelled(self, inputs: Inputs, targets: Any) -> tuple[Inputs, Any]:
        """Return what `logits` and `activations` take, and what the derivatives do."""
        return inputs, targets

    def row(self, inputs: Inputs, index: int) -> Inputs:
        """Return one example as a batch of its own."""
        return rows_of(inputs, slice(index, index + 1))

    def queries(self, inputs: Inputs, targets: Any) -> tuple[Inputs, Any, Tensor]:
        """Return the queries in the order that they are best run in, and their indices."""
        self.require_unchanged()
        return inputs, targets, torch.arange(count_rows(inputs))

    def restored(self, scores: Tensor, queries: Tensor | None = None) -> Tensor:
        """Return scores ``[..., N]`` of `rows`, and of those `queries`, in the caller's order."""
        return scores

    @cached_property
    def order(self) -> Tensor:
        return torch.arange(len(self.rows))

    @cached_property
    def row_sizes(self) -> Tensor:
        return self.sizes(self.order, None)

    @property
    def sample_tokens(self) -> int:
        return len(self.sample_targets)

    def sizes(self, inputs: Inputs, targets: Any) -> Tensor:
        """Return ``[B, 2]``: how many tokens each row has and predicts. A tensor is one token."""
        return torch.tensor([1, 0]).expand(count_rows(inputs), 2)

    def outputs(self, inputs: Inputs) -> tuple[int, ...]:
        """Return how many rows of `logits` each example has."""
        return (1,) * count_rows(inputs)

    def embedding_copies(self, inputs: Inputs) -> int:
        """Return how many copies to make of an embedding that all rows share, as of positions."""
        return 1

    def keeps_factors(self, positions: int, height: int, width: int) -> bool:
        """Whether a layer's gradients are better kept as factors than as matrices."""
        return worth_factoring(positions, height, width)

    def counted_positions(
        self, inputs: Inputs, output_gradients: Sequence[Tensor], every: bool
    ) -> Sequence[Tensor | None]:
        """Return a mask ``[B, T]`` on the CPU for each layer, or None if all positions count."""
        return [None] * len(output_gradients)

    def pass_tokens(self, input_bytes: int) -> float:
        """Return how many tokens make a pass quickest, if each brings the layers so many bytes."""
        on_cpu = max(16, _CPU_INPUT_BYTES // max(input_bytes, 1))
        return on_cpu if self.device.type == "cpu" else torch.inf

    def cut(self, sizes: Tensor, costs: Tensor, limit: float, most: int) -> list[slice]:
        """Cut rows into passes of at most `most`, and of `costs` within `limit` if they can be."""
        fitting = int(limit / float(costs[0]) + 1e-6) if len(costs) else 1
        return even_spans(len(sizes), max(1, min(most, fitting)))

    def batches(self, most: int, inputs: Inputs | None = None) -> list[Tensor]:
        """Cut `rows`, or the `queries` given, into passes without gradients."""
        self.require_unchanged()
        sizes = self.row_sizes if inputs is None else self.sizes(inputs, None)
        spans = self.cut(sizes, sizes[:, 0], min(self.pass_tokens(1), 2**14), most)
        return [torch.arange(span.start, span.stop) for span in spans]

    def frozen_bytes(self) -> int:
        """Return the size of what `run_frozen_layers` keeps, or 0 if it does not apply."""
        return 0

    def run_frozen_layers(self) -> None:
        """Put the frozen lower layers' outputs in `rows`, until a checkpoint changes them."""

    def prepare(self, inputs: Inputs) -> Inputs:
        """Return a copy of `inputs` for this model, which may change them in place."""
        if not isinstance(inputs, Tensor):
            return {name: self.prepared(x, self._input_dtype) for name, x in inputs.items()}
        return self.prepared(inputs, self._input_dtype)

    def prepared(self, tensor: Tensor, floats: torch.dtype | None = None) -> Tensor:
        dtype = (floats or self.dtype) if tensor.is_floating_point() else tensor.dtype
        return tensor.detach().to(self.device, dtype, copy=True)

    def logits(self, inputs: Inputs) -> Tensor:
        """Return the model's outputs, flattened to ``[B, C]``."""
        return _flat(self._run_model(inputs))

    def _run_model(self, inputs: Inputs) -> Tensor:
        with self.running(), plain_run(), self.autocast():
            return self.widened(self._outputs(inputs))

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
            seen[module] = self.widened(value if isinstance(value, Tensor) else value[0]).clone()

        hooks = [module.register_forward_hook(record, with_kwargs=True) for module in modules]
        logits = self._run(inputs, hooks)
        require_called(self.model, seen, modules, len(logits))
        return torch.cat([seen[m][..., None].flatten(1) for m in modules], 1), logits

    def _run(self, inputs: Inputs, hooks: Sequence[Any]) -> Tensor:
        try:
            with torch.no_grad():
                return self.logits(inputs)
        finally:
            for hook in hooks:
                hook.remove()


def sweep(
    dataset: Any, groups: Sequence[Tensor], description: str
) -> Iterator[tuple[Tensor, Inputs, Tensor]]:
    """Yield each group of rows with its inputs and labels, and show a progress bar."""
    with progress(description, sum(map(len, groups))) as advance:
        for rows in groups:
            yield rows, *take(dataset, rows)
            advance(len(rows))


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
    if logits.numel() and not torch.stack(logits.detach().aminmax()).isfinite().all():
        raise ExplainerError("The model's outputs are not finite. Check its weights and inputs.")


def in_float64(tensor: Tensor) -> Tensor:
    """Return `tensor` in float64, and on the CPU if its device has none, as Apple's has not."""
    return (tensor.cpu() if tensor.device.type == "mps" else tensor).double()


def rows_of(inputs: Inputs, rows: slice | Tensor | None) -> Inputs:
    if isinstance(inputs, Tensor):
        return inputs[rows]
    return {name: tensor[rows] for name, tensor in inputs.items()}


def even_spans(total: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, total)) for start in range(0, total, size)]


def count_rows(inputs: Inputs) -> int:
    return len(inputs if isinstance(inputs, Tensor) else next(iter(inputs.values())))
