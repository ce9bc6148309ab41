"""The frozen lower layers of a transformer: without dropout, and so run once for each row."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn

from tdahub._progress import progress
from tdahub.data.batches import Inputs, to_device
from tdahub.data.examples import Examples
from tdahub.data.text.examples import TextExamples
from tdahub.models.layers import blocks_of, embedding_layers
from tdahub.training.devices import attempt, repeatable
from tdahub.training.products import fast_products

# The input that holds, for each token, what the frozen layers made of it.
_OUTPUT = "frozen_output"
_MAX_BYTES = 2 * 1024**3
_TOKENS = 1024


class _Computed(Exception):
    pass


class FrozenLayers:
    """The embeddings of `model` and its lowest blocks, as far as nothing in them is trained."""

    def __init__(self, model: nn.Module, data: Examples) -> None:
        self._model = model
        blocks = blocks_of(model) if isinstance(data, TextExamples) else []
        lower = embedding_layers(model) if blocks else []
        self._embeddings = lower if all(map(_is_frozen, lower)) else []
        self.blocks = list(takewhile(_is_frozen, blocks)) if self._embeddings else []
        self._in_tuple: bool | None = None

    def eval(self) -> None:
        for module in (*self._embeddings, *self.blocks):
            module.eval()

    def run_once(self, data: Examples, *, same_bits: bool = True) -> Examples:
        """Return `data` with these layers' output in it, unless that is too large or no use."""
        if not self.blocks or not (isinstance(data, TextExamples) and data.is_one_sequence):
            return data
        sample = data.subset(data.lengths.argsort()[[0, -1]])
        if _OUTPUT in sample[0][0]:
            return data
        self._model.eval()
        threads = repeatable(self._device) if same_bits else nullcontext()
        with threads, fast_products(self._model), torch.no_grad():
            if not self._can_skip(sample):
                return data
            lengths = data.lengths
            width = self._output(sample.take(torch.tensor([0]))[0]).shape[-1]
            if 4 * width * int(lengths.sum()) > _MAX_BYTES:
                return data
            outputs = torch.empty(int(lengths.sum()), width)
            places = outputs.split(lengths.tolist())
            with progress("Running the frozen layers", len(data)) as advance:
                for rows in data.by_length(torch.arange(len(data)), _TOKENS, self._model):
                    hidden = self._output(data.take(rows)[0])
                    for row, output in zip(rows.tolist(), hidden, strict=True):
                        places[row].copy_(output[: lengths[row]])
                    advance(len(rows))
        return data.with_field(_OUTPUT, outputs)

    @contextmanager
    def skipped(self, inputs: Inputs) -> Iterator[Inputs]:
        """Yield the model's own `inputs`. If they held these layers' output, those do not run."""
        if not isinstance(inputs, Mapping) or _OUTPUT not in inputs:
            yield inputs
            return
        own = {name: tensor for name, tensor in inputs.items() if name != _OUTPUT}
        if self._in_tuple is None:
            with torch.no_grad():
                self._output({name: tensor[:1, :2] for name, tensor in own.items()})
        output = (inputs[_OUTPUT], None) if self._in_tuple else inputs[_OUTPUT]
        with ExitStack() as restore:
            for block in self.blocks:
                block.forward = lambda *_, **__: output
                restore.callback(delattr, block, "forward")
            yield own

    @property
    def _device(self) -> torch.device:
        return next(self._model.parameters()).device

    def _output(self, inputs: Mapping[str, Tensor]) -> Tensor:
        def stop(module: nn.Module, args: Any, output: Any) -> None:
            self._in_tuple = not isinstance(output, Tensor)
            raise _Computed(output[0] if self._in_tuple else output)

        try:
            with self.blocks[-1].register_forward_hook(stop):
                self._model(**to_device(inputs, self._device))  # type: ignore[arg-type]
        except _Computed as computed:
            return computed.args[0]
        raise RuntimeError("the model does not call its blocks")

    def _can_skip(self, sample: TextExamples) -> bool:
        """Try it: some models hand more from block to block than one vector a token."""
        inputs: Any = to_device(sample.take(torch.arange(len(sample)))[0], self._device)
        real, expected = inputs["attention_mask"].bool(), self._model(**inputs).logits
        with attempt(RuntimeError, TypeError, ValueError, IndexError, AttributeError):
            # A trained weight may feed frozen blocks, as DeBERTa's relative positions do.
            with torch.inference_mode(False), torch.enable_grad():
                if self._output({k: v.clone() for k, v in inputs.items()}).requires_grad:
                    return False
            stored = self._output(inputs) * real[..., None]
            with self.skipped(inputs | {_OUTPUT: stored}) as own:
                found = self._model(**own).logits  # type: ignore[arg-type]
            gap = (found - expected)[real] if expected.ndim == 3 else found - expected
            return bool(gap.abs().max() <= 1e-5 * expected.abs().max())
        return False


def _is_frozen(module: nn.Module) -> bool:
    return not any(parameter.requires_grad for parameter in module.parameters())


def own_state(model: nn.Module, make_first: Callable[[], nn.Module]) -> dict[str, Tensor]:
    """Return the state of `model`, without the frozen weights that another model has too."""
    state, named = model.state_dict(), model.named_parameters(remove_duplicate=False)
    frozen = [name for name, weight in named if not weight.requires_grad]
    first = make_first().state_dict() if frozen else {}
    same = {name for name in frozen if name in first and first[name].equal(state[name])}
    return {name: tensor for name, tensor in state.items() if name not in same}
