"""A device that works, and arithmetic on it that gives the same bits on every run."""

import platform
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from tdahub.errors import ConfigError


@contextmanager
def repeatable(device: torch.device, *, tf32: bool = False, threads: int = 1) -> Iterator[None]:
    """Fix the settings that decide the order and precision of sums, and restore them on exit.

    Training amplifies rounding, and rounding depends on the number of threads. So a model gets
    one thread by default, and more cores are used by training more models at once. `tf32` lets a
    GPU run convolutions at reduced precision, which is as repeatable.
    """
    with ExitStack() as restore:
        restore.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(threads)
        if device.type == "cuda":
            _fix_cuda(restore)
            restore.enter_context(cuda_float32(tf32=tf32))
        # The fused kernels' gradients are far off where attention's logits are large, as Pythia's
        # are. On a GPU they also do not repeat themselves, and draw other masks than a replay.
        restore.enter_context(sdpa_kernel(SDPBackend.MATH))
        _leave_autocast(restore, device)
        yield


def _leave_autocast(restore: ExitStack, device: torch.device) -> None:
    """Be outside every autocast block, which ``autocast(enabled=False)`` is not.

    PyTorch keeps the weights that it has cast until the outermost block ends. Inside another one,
    a loop that enters autocast at each step would compute with its first step's weights forever.
    """
    restore.callback(
        torch.set_autocast_enabled, device.type, torch.is_autocast_enabled(device.type)
    )
    torch.set_autocast_enabled(device.type, False)
    open_blocks = torch.autocast_increment_nesting() - 1
    torch.autocast_decrement_nesting()
    for _ in range(open_blocks):
        torch.autocast_decrement_nesting()
        restore.callback(torch.autocast_increment_nesting)
    torch.clear_autocast_cache()


def _fix_cuda(restore: ExitStack) -> None:
    cudnn = torch.backends.cudnn
    for owner, flag, value in [
        (cudnn, "enabled", True),
        (cudnn, "benchmark", False),
        (cudnn, "deterministic", True),
        (torch.backends.cuda.matmul, "allow_bf16_reduced_precision_reduction", False),
    ]:
        restore.callback(setattr, owner, flag, getattr(owner, flag))
        setattr(owner, flag, value)
    if not torch.are_deterministic_algorithms_enabled():
        restore.callback(torch.use_deterministic_algorithms, False)
        torch.use_deterministic_algorithms(True, warn_only=True)


@contextmanager
def cuda_float32(*, tf32: bool = False) -> Iterator[None]:
    """Keep a GPU from rounding float32 to TF32's three digits. With `tf32`, cuDNN still may."""
    with ExitStack() as restore:
        _set_float32(restore, tf32)
        yield


def _set_float32(restore: ExitStack, tf32: bool) -> None:
    backends: Any = torch.backends
    cudnn = backends.cudnn
    # torch has two sets of precision flags. Setting the older changes the newer too, and reading
    # the older raises once the newer have been set to something else.
    newer = {}
    if hasattr(backends, "fp32_precision"):
        newer = dict.fromkeys([backends.cuda.matmul, backends.mkldnn.matmul], "ieee")
        newer |= dict.fromkeys([cudnn.conv, cudnn.rnn], "tf32" if tf32 else "ieee")
    for operation in newer:
        restore.callback(_restore_precision, operation, operation.fp32_precision)
    with suppress(RuntimeError):
        restore.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
    with suppress(RuntimeError):
        restore.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
        cudnn.allow_tf32 = tf32
    for operation, precision in newer.items():
        operation.fp32_precision = precision


def _restore_precision(operation: Any, precision: str) -> None:
    operation.fp32_precision = "none"  # A value that was inherited should be so again.
    if operation.fp32_precision != precision:
        operation.fp32_precision = precision


def is_out_of_memory(error: BaseException) -> bool:
    """On a CPU, and in cuBLAS and cuDNN, that is a plain `RuntimeError`."""
    signs = ("out of memory", "can't allocate memory", "ALLOC_FAILED", "ALLOCATION_FAILED")
    return isinstance(error, torch.OutOfMemoryError) or any(sign in str(error) for sign in signs)


@contextmanager
def attempt(*kinds: type[Exception]) -> Iterator[None]:
    """Suppress errors of these `kinds`, but not a lack of memory, which may change no method."""
    try:
        yield
    except kinds as error:
        if is_out_of_memory(error):
            raise


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()


def pool(device: torch.device) -> list[torch.device]:
    """Return the devices that `device` stands for, starting with the one that it means here.

    ``"cuda"`` stands for all visible GPUs of that kind. Another kind would round otherwise, and a
    truth would then depend on which worker took which job.
    """
    if device.type != "cuda" or device.index is not None:
        return [device]
    first, count = torch.cuda.current_device(), torch.cuda.device_count()
    gpus = [torch.device("cuda", (first + step) % count) for step in range(count)]
    return [gpu for gpu in gpus if device_name(gpu) == device_name(gpus[0])]


def usable_device(name: str | torch.device) -> torch.device:
    """Return the device, or say why it cannot be used before any work is done."""
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:
        reason = str(error).partition("\n")[0]
        raise ConfigError(f"The device {name!r} cannot be used: {reason}. Try 'cpu'.") from error
    return device
