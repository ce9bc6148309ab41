"""Devices that users name."""

import torch

from tdahub.errors import ConfigError


def usable_device(name: str | torch.device) -> torch.device:
    """Return the device, or say why it cannot be used before any work is done."""
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:
        reason = str(error).partition("\n")[0]
        raise ConfigError(f"The device {name!r} cannot be used: {reason}. Try 'cpu'.") from error
    return device
