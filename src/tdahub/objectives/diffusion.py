"""Denoising diffusion (Ho et al., 2020): ``model(noisy, timesteps)`` predicts the added noise."""

import math
from typing import Any

import torch
from pydantic import Field
from torch import Tensor, nn

from tdahub.config.strict import Strict
from tdahub.errors import ConfigError
from tdahub.models.denoisers import TIME_STEPS, signal_and_noise
from tdahub.objectives.base import register_objective, widened
from tdahub.objectives.drawing import Drawing

_SAMPLING_STEPS, _SAMPLED_AT_ONCE = 50, 256


class _DiffusionArgs(Strict):
    draws: int = Field(Drawing.draws, ge=1, le=100_000)


@register_objective("diffusion")
class Diffusion(Drawing):
    """The mean squared error of the predicted noise. `run` gives both as ``[B, draws, ...]``."""

    name = "diffusion"
    labels = "unused"  # type: ignore[assignment]
    measurements = ("neg_denoising_loss", "output_norm")

    def __init__(self, **args: Any) -> None:
        parsed = _DiffusionArgs.parse(args, "objective.args")
        self.draws, self.args = parsed.draws, parsed.model_dump(exclude_defaults=True)

    def run(
        self, model: nn.Module, inputs: Any, targets: Tensor, seeds: Tensor, draws: int
    ) -> tuple[Tensor, Tensor]:
        timesteps, noise = _draws(inputs, seeds, draws)
        images = inputs.repeat_interleave(draws, 0)
        signal_scale, noise_scale = signal_and_noise(timesteps.flatten(), images)
        noisy = signal_scale * images + noise_scale * noise.flatten(0, 1)
        return _predicted(model, noisy, timesteps.flatten()).reshape(noise.shape), widened(noise)

    def drawn_targets(
        self, model: nn.Module, inputs: Tensor, targets: Tensor, seeds: Tensor
    ) -> Tensor:
        return widened(_draws(inputs, seeds, self.draws)[1])

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return (outputs - targets).square().flatten(1).mean(1)

    def measured(self, outputs: Tensor, targets: Tensor, measurement: str) -> Tensor:
        if measurement == "output_norm":
            return outputs.square().flatten(1).mean(1)
        return -self.loss(outputs, targets)

    @torch.no_grad()
    def generate(self, model: nn.Module, like: Tensor, seeds: Tensor) -> Tensor:
        """Return an image for each of `seeds`, by DDIM, in the shape and range of rows `like`."""
        low, high = like.aminmax()
        images = []
        for some in seeds.to(like.device).split(_SAMPLED_AT_ONCE):
            image, noise = (
                like.new_zeros(len(some), *like.shape[1:]),
                _draws(like, some, 1)[1][:, 0],
            )
            for step in reversed(range(0, TIME_STEPS, TIME_STEPS // _SAMPLING_STEPS)):
                timesteps = torch.full_like(some, step)
                signal_scale, noise_scale = signal_and_noise(timesteps, image)
                noisy = signal_scale * image + noise_scale * noise
                noise = _predicted(model, noisy, timesteps)
                image = ((noisy - noise_scale * noise) / signal_scale).clamp(low, high)
                noise = (noisy - signal_scale * image) / noise_scale
            images.append(image)
        return torch.cat(images)


def _predicted(model: nn.Module, noisy: Tensor, timesteps: Tensor) -> Tensor:
    needs = "The objective diffusion needs model(noisy, timesteps) to give noise of noisy's shape"
    try:
        output = model(noisy, timesteps)
    except TypeError as error:
        raise ConfigError(f"{needs}, but: {error}. Use a model such as denoiser.") from error
    output = getattr(output, "sample", output)
    if not isinstance(output, Tensor) or output.shape != noisy.shape:
        found = list(output.shape) if isinstance(output, Tensor) else type(output).__name__
        raise ConfigError(f"{needs}, {list(noisy.shape)}, but it gave {found}.")
    return output


def _draws(like: Tensor, seeds: Tensor, draws: int) -> tuple[Tensor, Tensor]:
    """Return time steps ``[B, draws]``, and noise ``[B, draws, ...]`` for rows `like`.

    The steps are evenly spaced from a random start. Each has a noise and then its negative, whose
    errors largely cancel.
    """
    pairs, size = math.ceil(draws / 2), like.shape[1:].numel()
    uniform = _uniform(seeds, 1 + pairs * size)
    start = (uniform[:, :1].add(1) * (TIME_STEPS / 2)).long().clamp(max=TIME_STEPS - 1)
    timesteps = (start + TIME_STEPS * torch.arange(pairs, device=seeds.device)) // pairs
    noise = uniform[:, 1:].erfinv().mul_(math.sqrt(2)).view(-1, pairs, *like.shape[1:]).to(like)
    noise = torch.stack([noise, -noise], 2).flatten(1, 2)
    return timesteps.repeat_interleave(2, 1)[:, :draws], noise[:, :draws]


def _uniform(seeds: Tensor, count: int) -> Tensor:
    """Return ``[B, count]`` between −1 and 1, by SplitMix64: the same on every device."""
    bits = seeds[:, None] + torch.arange(1, count + 1, device=seeds.device) * -0x61C8864680B583EB
    for shift, factor in ((30, -0x40A7B892E31B1A47), (27, -0x6B2FB644ECCEEE15)):
        bits ^= (bits >> shift).bitwise_and_(2 ** (64 - shift) - 1)
        bits *= factor
    return (bits >> 40).float().add_(0.5).div_(2**23)
