"""A transformer's blocks, and freezing them."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import nn

from tdahub.errors import ConfigError, suggest


class _Reached(Exception):
    pass


def blocks_of(model: nn.Module) -> list[nn.Module]:
    """Return the blocks, lowest first; none if the model does not keep them in one list."""
    depth = getattr(getattr(model, "config", None), "num_hidden_layers", None)
    lists = [m for m in model.modules() if isinstance(m, nn.ModuleList) and len(m) == depth]
    return list(lists[0]) if lists else []


def is_new(model: nn.Module, name: str) -> bool:
    """Say whether a weight or layer is part of the head, which pretraining may not have had."""
    body = getattr(model, "base_model_prefix", "")
    outside = hasattr(model, body) and not name.startswith(f"{body}.")
    return outside or "pooler" in name


def embedding_layers(model: nn.Module) -> list[nn.Module]:
    """Return the modules that run before the first block."""
    finished: list[nn.Module] = []

    def stop(*_: object) -> None:
        raise _Reached

    device = next(model.parameters()).device
    tokens = torch.ones(1, 2, dtype=torch.long, device=device)
    inputs = {"input_ids": tokens, "attention_mask": tokens}
    if getattr(model, "main_input_name", None) == "pixel_values":
        config: Any = model.config
        shape = (1, config.num_channels, config.image_size, config.image_size)
        inputs = {"pixel_values": torch.zeros(shape, device=device)}
    modes = {module: module.training for module in model.modules()}
    with ExitStack() as hooks, torch.no_grad(), suppress(_Reached):
        for module, mode in modes.items():
            hooks.enter_context(module.register_forward_hook(lambda m, *_: finished.append(m)))
            hooks.callback(setattr, module, "training", mode)
        hooks.enter_context(blocks_of(model)[0].register_forward_pre_hook(stop))
        model.eval()(**inputs)
    return finished


def freeze(model: nn.Module, which: int | Sequence[str]) -> None:
    """Freeze the named modules, or the embeddings and the lowest `which` blocks."""
    if isinstance(which, int):
        blocks = blocks_of(model)
        if not blocks or which > len(blocks):
            raise ConfigError(
                f"model.args.freeze is {which}, and {len(blocks)} blocks were found in the model. "
                "Give at most that many, or a list of the modules' names."
            )
        modules = [*embedding_layers(model), *blocks[:which]]
    else:
        known = dict(model.named_modules(remove_duplicate=False))
        for name in which:
            if not name or name not in known:
                raise ConfigError(
                    f"model.args.freeze: the model has no layer {name!r}. "
                    f"{suggest(name, filter(None, known))}"
                )
        modules = [known[name] for name in which]
    for module in modules:
        module.requires_grad_(False)


def fuse_activations(model: nn.Module) -> None:
    """Replace GPT-2's GELU, which is written out in eight operations, by torch's one."""
    for module in model.modules():
        kind = type(module)
        if kind.__name__ == "NewGELUActivation" and kind.__module__ == "transformers.activations":
            module.forward = partial(nn.functional.gelu, approximate="tanh")


def initialise_anew(module: Any) -> None:
    """Draw the weights of a transformers model as it does before pretraining; skip any other."""
    if hasattr(module, "_init_weights") and hasattr(module, "config"):
        for part in (*module.modules(), *module.parameters(), *module.buffers()):
            vars(part).pop("_is_hf_initialized", None)  # which marks what it must leave alone
        module.initialize_weights()
