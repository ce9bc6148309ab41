"""Checkpoints as users keep them: safetensors, `torch.save` files, `Trainer` folders, adapters.

No file runs code: `torch.save` files are read with ``weights_only``.
"""

import filecmp
import json
import re
import warnings
import zipfile
from argparse import Namespace
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from numbers import Real
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tdahub._progress import notice
from tdahub.errors import ConfigError, IntegrityError
from tdahub.models.isolation import isolated
from tdahub.models.lora import ADAPTER_CONFIG, ADAPTER_WEIGHTS, is_merged
from tdahub.models.model_files import require_own_base
from tdahub.store.tensors import load_checkpoint, load_tensors, stored_rate
from tdahub.training.devices import attempt

File = str | PathLike[str]
Checkpoints = Sequence[str | Path] | str | Path | None
LoadCheckpoint = Callable[[nn.Module, Any], float]

_WRAPPERS = ("state_dict", "model_state_dict", "model", "model_state", "net", "module", "weights")
_OPTIMIZERS = ("optimizer", "optimizer_state_dict", "optimizer_state", "optimizer_states")
_WEIGHTS = (ADAPTER_WEIGHTS, "adapter_model.bin", "model*.safetensors", "pytorch_model*.bin")
# What changes an adapter's effect without showing in the shapes of its weights.
_ADAPTER_SETTINGS = ("lora_alpha", "use_rslora", "alpha_pattern", "alora_invocation_tokens")
# Any other start, such as PiSSA's, also changes the weights that the adapter is added to.
_PLAIN_STARTS = (None, True, False, "gaussian", "eva", "orthogonal")
_PROMPT = "prompt_encoder.{}.embedding.weight"
_FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
# What training scripts save beside their weights: their arguments, and a score as NumPy gives it.
_PLAIN_VALUES: list[Any] = [Namespace, np.dtype, np.float64(0).__reduce__()[0]]
_PLAIN_VALUES += [type(np.dtype(kind)) for kind in ("float32", "float64", "int64")]
_OWN_LOADER = "An explainer can also read it with a checkpoints_load_func of your own."


def checkpoint_paths(given: File | Iterable[Any] | None) -> list[Any]:
    """Return `given` as a list, oldest first. A `Trainer`'s folder stands for its checkpoints."""
    listed = [given] if isinstance(given, str | PathLike) else list(given or ())
    if not all(isinstance(path, str | PathLike) for path in listed):
        return listed  # of whatever a checkpoints_load_func takes
    folder = Path(listed[0]).expanduser() if len(listed) == 1 else None
    if folder and (steps := sorted(folder.glob("checkpoint-[0-9]*"), key=_numbers)):
        _refuse_own_model(folder, steps[-1])
        return steps
    latest: dict[str, File] = {}  # by what is left of a name without its numbers
    for path in listed:
        earlier = latest.get(series := re.sub(r"\d+", "", str(path)), path)
        if _numbers(path) < _numbers(earlier):
            raise ConfigError(
                f"The checkpoints must be in order, oldest first, but {earlier} comes before "
                f"{path}. Sort them by their numbers, or rename them if those count something else."
            )
        latest[series] = path
    return listed


def weight_files(checkpoint: File) -> list[Path]:
    """Return the files that hold the weights of a checkpoint, which is a file or a folder."""
    if not isinstance(checkpoint, str | PathLike):
        raise ConfigError(f"A checkpoint must be a path, not {checkpoint!r:.60}. Save it first.")
    path = Path(checkpoint).expanduser()
    if not (files := [path] if path.is_file() else _files_in(path)):
        raise ConfigError(
            f"The checkpoint {path} is neither a file nor a folder that save_pretrained wrote."
        )
    return files


def load_weights(model: nn.Module, checkpoint: File) -> None:
    """Copy a checkpoint into `model`. It may leave out weights that are frozen or tied."""
    files = weight_files(checkpoint)
    if stored_rate(files[0]) is not None:
        load_checkpoint(model, files[0])
        return
    state, folder = _joined(files), files[0].parent
    if files[0].stem == "adapter_model":
        _load_adapter(model, state, folder)
        return
    _refuse_quantized(model, state, checkpoint)
    state = _without_computed_buffers(model, state)
    if _misfit(model, state) and (folder / "config.json").is_file():
        # transformers renames and fuses some weights as it saves them, and only it knows which.
        with attempt(AttributeError, OSError, RuntimeError, ValueError):
            state = _through_transformers(model, folder) or state
    if fault := _misfit(model, state):
        raise IntegrityError(
            f"The checkpoint {checkpoint} does not fit the model: {fault}. Give the model that "
            f"saved it. {_OWN_LOADER}"
        )
    model.load_state_dict(_renamed(model, state), strict=False)


def learning_rates(checkpoints: Sequence[File]) -> list[float]:
    """Return the rate that each checkpoint was saved at, or 1 for all unless all record theirs."""
    rates = [_rate(weight_files(checkpoint)[0]) for checkpoint in checkpoints]
    if None not in rates and any(rates):
        return [rate or 0.0 for rate in rates]
    if len(rates) > 1:
        notice("Not every checkpoint records its learning rate, so they are weighted equally.")
    return [1.0] * len(rates)


def _files_in(folder: Path) -> list[Path]:
    return next(filter(None, (sorted(folder.glob(pattern)) for pattern in _WEIGHTS)), [])


def _refuse_own_model(folder: Path, last: Path) -> None:
    """A `Trainer` may have saved its best model, or a later one, beside its checkpoints."""
    names = [file.name for file in _files_in(folder)]
    if filecmp.cmpfiles(folder, last, names, shallow=False)[0] != names:
        raise ConfigError(
            f"{folder} holds a model of its own, which differs from {last.name}. List the "
            "checkpoints yourself, and end with the one that is the trained model."
        )


def _numbers(path: File) -> list[int]:
    """Return the whole numbers in a path. One with a decimal point is a score, and no count."""
    return [int(text) for text in re.findall(r"\d+(?:\.\d+)?", str(path)) if "." not in text]


def _saved(file: Path) -> Any:
    try:
        with torch.serialization.safe_globals(_PLAIN_VALUES):
            return torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except Exception as error:  # An unpickler raises errors of every kind.
        raise IntegrityError(
            f"Cannot read {file} as plain weights: it is damaged, or holds Python objects, which "
            f"could run code. Save model.state_dict() alone. {_OWN_LOADER}"
        ) from error


def _state(file: Path) -> Mapping[str, Tensor]:
    saved = load_tensors(file) if file.suffix == ".safetensors" else _saved(file)
    if isinstance(saved, Mapping):
        for state in (*(saved.get(key) for key in _WRAPPERS), saved):
            if isinstance(state, Mapping) and state and all(map(torch.is_tensor, state.values())):
                return state
    raise IntegrityError(
        f"{file} holds no state dict, alone or under a key such as 'state_dict' or 'model'. "
        f"Save model.state_dict(). {_OWN_LOADER}"
    )


def _joined(files: Sequence[Path]) -> Mapping[str, Tensor]:
    state: dict[str, Tensor] = {}
    for file in files:
        if state.keys() & (shard := _state(file)).keys():
            raise ConfigError(
                f"{file.parent} holds several models, such as {files[0].name} and {file.name}. "
                "List the files that are the checkpoints."
            )
        state |= shard
    return state


def _refuse_quantized(model: nn.Module, state: Mapping[str, Tensor], checkpoint: File) -> None:
    weights = {name for name, weight in model.named_parameters() if weight.dtype in _FLOATS}
    for name, tensor in _renamed(model, state).items():
        if name in weights and tensor.dtype not in _FLOATS:
            raise IntegrityError(
                f"The checkpoint {checkpoint} is quantized: its {name} is {tensor.dtype}. "
                f"Dequantize it and save it again. {_OWN_LOADER}"
            )


def _renamed(model: nn.Module, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return `state` under the model's names, whether either was compiled or inside a wrapper."""

    def plain(names: Iterable[str]) -> dict[str, str]:
        return {re.sub(r"^(module\.)+", "", name.replace("_orig_mod.", "")): name for name in names}

    own, saved = plain(model.state_dict()), plain(state)
    prefixes = dict.fromkeys(["", *(name.partition(".")[0] + "." for name in saved)])
    counts = {prefix: sum(prefix + name in saved for name in own) for prefix in prefixes}
    prefix, *rivals = (prefix for prefix in counts if counts[prefix] == max(counts.values()))
    if prefix and rivals:
        raise IntegrityError(
            f"The checkpoint holds several models, as {prefix}* and {rivals[0]}*. Save the state "
            f"dict of the one to explain. {_OWN_LOADER}"
        )
    inside = {name.removeprefix(prefix): saved[name] for name in saved if name.startswith(prefix)}
    return {own.get(name, name): state[key] for name, key in inside.items()}


def _without_computed_buffers(model: nn.Module, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """bergson also saves what a model computes for itself, such as the frequencies of RoPE."""
    saved = model.state_dict()
    same = {
        name
        for name, own in model.named_buffers()
        if name not in saved and name in state and own.shape == state[name].shape
        if own.cpu().allclose(state[name].to(own.dtype))
    }
    return {name: tensor for name, tensor in state.items() if name not in same}


def _misfit(model: nn.Module, state: Mapping[str, Tensor]) -> str | None:
    own, state = model.state_dict(keep_vars=True), _renamed(model, state)
    for name, tensor in state.items():
        if name not in own:
            return f"the model has no {name}"
        if tensor.shape != own[name].shape:
            return f"its {name} is {list(tensor.shape)}, and the model's {list(own[name].shape)}"
    covered = {own[name] for name in state} | {p for p in model.parameters() if not p.requires_grad}
    return next((f"it lacks {name}" for name in own if own[name] not in covered), None)


def _through_transformers(model: Any, folder: Path) -> Mapping[str, Tensor] | None:
    read, report = type(model).from_pretrained(
        folder,
        config=model.config,
        local_files_only=True,
        output_loading_info=True,
        use_kernels=False,
    )
    return None if any(report.values()) else read.state_dict()


def _load_adapter(model: nn.Module, state: Mapping[str, Tensor], folder: Path) -> None:
    model = getattr(model, "_orig_mod", model)
    if not (configs := getattr(model, "peft_config", None)):
        raise ConfigError(
            f"{folder} holds an adapter, and the model has none. Give it one, as "
            "PeftModel.from_pretrained(base, folder, is_trainable=True) does."
        )
    from peft import get_peft_model_state_dict, set_peft_model_state_dict

    if is_merged(model):
        raise ConfigError("The model's adapter is merged. Call unmerge_adapter() on it first.")
    active = (getattr(module, "active_adapters", None) for module in model.modules())
    name = next((names[0] for names in active if isinstance(names, list)), next(iter(configs)))
    ours, saved = vars(configs[name]), _json(folder / ADAPTER_CONFIG)
    require_own_base(folder, ours.get("base_model_name_or_path"))
    faults = [key for key in _ADAPTER_SETTINGS if key in saved and saved[key] != ours.get(key)]
    starts = {settings.get("init_lora_weights") for settings in (ours, saved or ours)}
    if len(starts) > 1 and starts - {*_PLAIN_STARTS}:
        faults.append("init_lora_weights")
    own = get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=False)
    shapes = {key.removeprefix("base_model.model."): x.shape for key, x in state.items()}
    faults += [
        k for k, x in own.items() if shapes.get(k.removeprefix("base_model.model.")) != x.shape
    ]
    missing = []
    if not faults:
        loaded = set_peft_model_state_dict(model, dict(state), name)
        # peft loads a tuned prompt apart from the rest, and then counts it in both.
        faults = [key for key in loaded.unexpected_keys if key != "prompt_embeddings"]
        missing = [key for key in loaded.missing_keys if not key.endswith(_PROMPT.format(name))]
    if faults:
        raise IntegrityError(
            f"The adapter in {folder} differs from the model's in {faults[0]}. Give the model the "
            f"adapter that its {ADAPTER_CONFIG} describes."
        )
    for key, weight in model.named_parameters():
        if weight.requires_grad and key in missing:
            raise IntegrityError(
                f"The adapter in {folder} lacks {key}, which is trainable in the model. If it was "
                "not trained, freeze it, in a card with model.args.freeze. If it was, save it too, "
                "with peft's modules_to_save."
            )


def _json(file: Path) -> dict[str, Any]:
    try:
        return json.loads(file.read_bytes()) if file.is_file() else {}
    except ValueError as error:
        raise IntegrityError(f"Cannot read {file}: {error}.") from error


def _rate(file: Path) -> float | None:
    found: list[Any] = [stored_rate(file)]
    if (state := _json(file.with_name("trainer_state.json"))) and found == [None]:
        if (scheduler := file.with_name("scheduler.pt")).is_file():
            found += _saved(scheduler).get("_last_lr", [])
        found += [entry.get("learning_rate") for entry in state.get("log_history", [])[::-1]]
    elif file.suffix != ".safetensors" and isinstance(saved := _saved(file), Mapping):
        found += [saved.get("lr"), saved.get("learning_rate")]
        for optimizer in filter(None, map(saved.get, _OPTIMIZERS)):
            with suppress(LookupError, TypeError):
                first = optimizer[0] if isinstance(optimizer, list) else optimizer
                found.append(first["param_groups"][0]["lr"])
    return next((float(rate) for rate in found if isinstance(rate, Real)), None)


def load_apart(
    model: nn.Module, shared: Sequence[Tensor], checkpoint: Any, load: LoadCheckpoint | None
) -> Any:
    """Load a checkpoint or a state dict, without writing to the memory of the `shared` weights.

    Those that change get memory of their own. Return what `load` does.
    """
    # A function of the user's may write to them in any way, so it gets copies.
    lent = {} if load in (None, load_checkpoint) else {weight: weight.data for weight in shared}
    for weight in lent:
        weight.data = weight.data.clone()
    with _CopyOnWrite(set(shared) - lent.keys()):
        if load is None and isinstance(checkpoint, Mapping):
            return model.load_state_dict(checkpoint, strict=False)
        returned = (load or load_weights)(model, checkpoint)
    for weight, data in lent.items():
        if (weight.device, weight.dtype) == (data.device, data.dtype) and weight.equal(data):
            weight.data = data
    return returned


class _CopyOnWrite(TorchFunctionMode):
    """Takes over `copy_`, by which `load_state_dict` writes, where it would write to `shared`."""

    def __init__(self, shared: set[Tensor]) -> None:
        super().__init__()
        self._shared = shared

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not Tensor.copy_ or args[0] not in self._shared:
            return func(*args, **(kwargs or {}))
        weight, values = args[:2]
        if not weight.equal(values.to(weight)):
            with torch.inference_mode(False):
                weight.data = torch.empty_like(weight).copy_(values.detach())
        return weight


def trained_model(
    model: nn.Module, checkpoints: list[Any], load: Callable[[nn.Module, Any], Any] | None
) -> nn.Module:
    """Return `model` or, if the last checkpoint has other weights, a copy that has those."""
    if not checkpoints:
        return model
    with torch.inference_mode(False):
        last = isolated(model, shared=model.parameters())
        load_apart(last, list(last.parameters()), checkpoints[-1], load)
    if all(map(torch.equal, _tensors(last), _tensors(model))):
        return model
    warnings.warn(
        f"The model's weights are not those of the last checkpoint, {checkpoints[-1]!s:.200}, so "
        "that checkpoint is explained. To explain the model as it is, leave out checkpoints.",
        stacklevel=2,
    )
    return last


def _tensors(model: nn.Module) -> list[Tensor]:
    return [x.to_dense() for x in model.state_dict().values() if isinstance(x, Tensor)]
