"""Low-rank adapters, by peft: new ones to train, and a saved one to start from."""

import json
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import nn

from tdahub.errors import ConfigError, ExplainerError, suggest
from tdahub.models.layers import is_new
from tdahub.models.transformer_args import Lora
from tdahub.store.tensors import load_tensors

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


def _peft() -> Any:
    try:
        import peft
    except ImportError:
        raise ConfigError("LoRA needs the peft package: pip install 'tdahub[lora]'.") from None
    return peft


def add_adapters(model: nn.Module, lora: Lora, *, head: bool, random: bool = False) -> None:
    """Adapt the layers that are not frozen, and train only the adapters and a new `head`.

    An adapter starts as no change to its layer, unless it is `random`.
    """
    peft = _peft()
    new = [w for name, w in model.named_parameters() if w.requires_grad and is_new(model, name)]
    config = peft.LoraConfig(
        r=lora.r,
        lora_alpha=lora.alpha or 2 * lora.r,
        lora_dropout=lora.dropout,
        target_modules=_targets(model, lora.target_modules),
        init_lora_weights=not random,
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets it, layer by layer
        peft.inject_adapter_in_model(config, model)
    for weight in new if head else ():
        weight.requires_grad_()
    model.eval()


def _targets(model: nn.Module, wanted: list[str] | None) -> list[str]:
    from transformers.pytorch_utils import Conv1D

    kinds = (nn.Linear, Conv1D, nn.Conv2d) if wanted else (nn.Linear, Conv1D)
    output = getattr(model, "get_output_embeddings", lambda: None)()
    layers = [
        name
        for name, module in model.named_modules()
        if isinstance(module, kinds)
        and module.weight.requires_grad
        and module is not output
        and not is_new(model, name)
    ]
    if not (wanted or layers):
        raise ConfigError(
            "model.args.lora finds no linear layer that is not frozen. Freeze less, or name "
            "convolutions with target_modules."
        )
    found = {end: [x for x in layers if f".{x}".endswith(f".{end}")] for end in wanted or ()}
    for end, names in found.items():
        if not names:
            ends = dict.fromkeys(name.rpartition(".")[2] for name in layers)
            raise ConfigError(
                f"model.args.lora.target_modules: outside its head and its frozen part, the model "
                f"has no layer {end!r}. {suggest(end, ends)}"
            )
    return sorted({name for names in found.values() for name in names}) or layers


def is_merged(model: nn.Module) -> bool:
    """Say whether an adapter is folded into its layers, where its own weights have no effect."""
    return any(getattr(module, "merged_adapters", None) for module in model.modules())


def refuse_dora(model: nn.Module) -> None:
    """peft detaches DoRA's weight norm, so autograd does not give the derivative of an output."""
    if any(len(getattr(module, "lora_magnitude_vector", ())) for module in model.modules()):
        raise ExplainerError(
            "peft leaves the norm of DoRA's weights out of the gradient, so the attributions would "
            "be wrong. Train plain LoRA, or explain the model that merge_and_unload() gives."
        )


def base_of(folder: Path) -> tuple[str, str | None] | None:
    """Return the model and the revision that the adapter in `folder` is for, if it holds one."""
    if not (folder / ADAPTER_CONFIG).is_file():
        return None
    config = json.loads((folder / ADAPTER_CONFIG).read_bytes())
    # A Megatron adapter names a module to import.
    if config.get("peft_type") != "LORA" or config.get("megatron_config"):
        raise ConfigError(
            f"The adapter in {folder} is no plain LoRA adapter. Merge it into its model with "
            "merge_and_unload(), and name the folder that save_pretrained then writes."
        )
    if not (base := config.get("base_model_name_or_path")):
        raise ConfigError(f"Give base_model_name_or_path in {folder / ADAPTER_CONFIG}.")
    return str(base), config.get("revision")


def merged(model: nn.Module, folder: Path) -> nn.Module:
    """Return `model` with the adapter in `folder` added to its weights."""
    peft, saved = _peft(), load_tensors(folder / ADAPTER_WEIGHTS)
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
        adapted = peft.PeftModel.from_pretrained(model, folder, torch_device="cpu")
        # peft skips, with a warning at most, what is not on both sides.
        taken = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
    loose = saved.keys() - taken.keys() - adapted.state_dict().keys()
    if odd := sorted(loose | taken.keys() - saved.keys()):
        raise ConfigError(
            f"The adapter in {folder} does not fit its model under this head, as only one of them "
            f"has {odd[0]}. Give the head that the adapter was trained with."
        )
    return adapted.merge_and_unload().requires_grad_()
