"""Models that predict the noise in an image, and the schedule by which that noise is added."""

import math
from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from tdahub.errors import ConfigError
from tdahub.models.registry import register_model

TIME_STEPS = 1000
_FREQUENCIES = 8
_PIXEL_ERROR = 0.2  # for pixels from −1 to 1


def signal_and_noise(timesteps: Tensor, like: Tensor) -> Tensor:
    """Return ``[2, B, 1, ...]``: the multiples of the image and of the noise in rows `like`."""
    scales = _schedule().to(like)[:, timesteps]
    return scales.view(2, -1, *[1] * (like.ndim - 1))


@cache
@torch.inference_mode(False)
def _schedule() -> Tensor:
    """The linear schedule of DDPM (Ho et al., 2020)."""
    betas = torch.linspace(1e-4, 0.02, TIME_STEPS, dtype=torch.float64, device="cpu")
    kept = (1 - betas).cumprod(0)
    return torch.stack([kept, 1 - kept]).sqrt()


@register_model("denoiser")
class Denoiser(nn.Module):
    """An MLP, ``fc_1`` and so on, that reads a flattened noisy image and its time step."""

    def __init__(self, in_features: int, hidden: Sequence[int]) -> None:
        super().__init__()
        widths = [in_features + 2 * _FREQUENCIES, *hidden, in_features]
        for depth, sides in enumerate(pairwise(widths), start=1):
            self.add_module(f"fc_{depth}", nn.Linear(*sides))

    def forward(self, noisy: Tensor, timesteps: Tensor) -> Tensor:
        signal, noise = signal_and_noise(timesteps, noisy)
        frequencies = torch.arange(1, _FREQUENCIES + 1).to(noisy)
        angles = math.pi * (timesteps.to(noisy)[:, None] / TIME_STEPS).sqrt() * frequencies
        hidden = torch.cat([noisy.flatten(1), angles.sin(), angles.cos()], 1)
        *lower, last = self.children()
        for layer in lower:
            hidden = nn.functional.silu(layer(hidden))
        # Narrow layers could not pass the noise on, so they estimate the clean image. This is the
        # expected noise if that estimate has a normal error.
        residual = noisy - signal * last(hidden).view_as(noisy)
        return residual * (noise / (noise**2 + (_PIXEL_ERROR * signal) ** 2))


@register_model("unet2d")
def unet2d(**args: Any) -> nn.Module:
    """Return diffusers' ``UNet2DModel``, with fresh weights."""
    try:
        from diffusers import UNet2DModel
    except ImportError:
        raise ConfigError("unet2d needs diffusers: pip install 'tdahub[diffusers]'.") from None
    return UNet2DModel(**args)
