"""What pictures of attributions show: queries beside their highest and lowest training rows."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from tdahub.data.batches import take
from tdahub.results.glossary import mark_meanings

_MAX_SIDE, _MAX_CHARACTERS, _MAX_VALUES = 128, 300, 12


@dataclass(frozen=True, eq=False)
class Example:
    """An example to look at: a uint8 ``[H, W]`` or ``[H, W, 3]`` image, or text."""

    content: np.ndarray | str
    row: int
    label: str
    attribution: float | None = None
    planted: bool = False  # shown with its strip's mark
    hit: bool | None = None  # of a highest example: whether the truth wants it for this query
    tokens: tuple[tuple[str, float], ...] = ()  # its text in pieces, with shares from −1 to 1


@dataclass(frozen=True)
class Strip:
    """A query beside its extreme training examples. Self-influence has no query."""

    query: Example | None
    top: list[Example]  # highest first
    bottom: list[Example]  # lowest last
    tied: bool = False  # examples that are not shown have the same attribution as some that are
    prose: bool = False  # the examples are text to read, and take a line each
    mark: str = "planted"
    relevant: int = 0  # how many training rows would be hits


class Sample(Protocol):
    """The attributions of a result's first queries, which only the process that ran it has."""

    @property
    def description(self) -> str | None:
        """What the card says of its benchmark."""

    def strips(self) -> list[Strip]: ...

    def detection(self) -> tuple[np.ndarray, np.ndarray, float] | None:
        """For mislabeling: shares of rows inspected, of flipped ones found, and of rows flipped."""

    def scatter(self) -> tuple[np.ndarray, np.ndarray, tuple[str, str]] | None:
        """For truth on subsets: predicted and measured outcomes, and what the two are."""


class Pictures:
    """Draws inputs like those of `rows`. Of a dict, it draws the largest tensor."""

    def __init__(self, rows: Any) -> None:
        # One range for all images undoes their normalisation and keeps their contrast comparable.
        some = _largest(take(rows, torch.linspace(0, len(rows) - 1, 256).long())[0])
        channels = some.transpose(0, 1).reshape(some.shape[1], -1) if some.ndim == 4 else some
        self._low, self._high = (end.reshape(-1, 1, 1) for end in channels.aminmax(dim=-1))

    def __call__(self, row: Any) -> np.ndarray | str:
        inputs = _largest(row)
        if inputs.ndim != 3 or len(inputs) not in (1, 3):
            values = [f"{value:.3g}" for value in inputs.flatten()[:_MAX_VALUES].tolist()]
            return ", ".join(values) + ", …" * (inputs.numel() > _MAX_VALUES)
        image = ((inputs - self._low) / (self._high - self._low).clamp_min(1e-12)).clamp(0, 1)
        if (side := max(image.shape[1:])) > _MAX_SIDE:
            size = [max(1, length * _MAX_SIDE // side) for length in image.shape[1:]]
            image = torch.nn.functional.interpolate(image[None], size, mode="area")[0]
        return (255 * image).round().byte().permute(1, 2, 0).squeeze(2).contiguous().numpy()


def _largest(inputs: Any) -> Tensor:
    tensor = max(inputs.values(), key=torch.numel) if isinstance(inputs, Mapping) else inputs
    return tensor.detach().cpu().float()


def prose(texts: Iterable[str], generates: bool) -> str:
    """Join a row's texts: a prompt and its answer, or a pair."""
    return (" → " if generates else " ‖ ").join(_shortened(text) for text in texts if text)


def _shortened(text: str) -> str:
    """Cut the middle out of a long text, as the end of a prompt is what the answer follows."""
    half = _MAX_CHARACTERS // 2
    return text if len(text) <= _MAX_CHARACTERS else f"{text[:half]} […] {text[-half:]}"


def caption(original: Tensor | float, used: Tensor | float) -> str:
    original, used = torch.as_tensor(original), torch.as_tensor(used)
    if used.ndim:
        return ""  # such as the tokens of an answer, which the text shows
    if used.is_floating_point():
        return f"{used:.3g}"
    return str(int(used)) if original == used else f"{int(original)}→{int(used)}"


def extremes(values: Tensor, count: int) -> tuple[list[int], list[int], bool]:
    """Return the places of the highest and the lowest values, each falling, and if others tie."""
    ends, tied = [], False
    for descending in (True, False):
        ordered, places = values.sort(descending=descending, stable=True)
        tied |= len(values) > count and bool(ordered[count - 1] == ordered[count])
        ends.append(places[:count].tolist())
    return ends[0], ends[1][::-1], tied


def hit_count(strips: Sequence[Strip]) -> str:
    """Count the hits among the highest examples. Empty where the truth names no relevant rows."""
    hits = [example.hit for strip in strips for example in strip.top if example.hit is not None]
    if not hits:
        return ""
    possible = sum(min(len(strip.top), strip.relevant) for strip in strips)
    found, missed = hits.count(True), hits.count(False)
    text = f"{found} hit{'s' * (found != 1)}, {missed} miss{'es' * (missed != 1)}"
    return text + f" (at most {possible} can hit)" * (possible < len(hits))


def marks_in(strips: Iterable[Strip]) -> dict[str, str]:
    """Return the word that marks some of these examples, if any has it, and what it means."""
    return mark_meanings(s.mark for s in strips if any(e.planted for e in [*s.top, *s.bottom]))
