"""What is needed of a language model, wherever it runs."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from tdahub.errors import EvaluatorError


class Continuation(NamedTuple):
    prompt: str
    output: str


Tokens = list[tuple[Hashable, float]]  # an output's tokens, each with its log-probability


class GenerativeModel(ABC):
    """Scores continuations. Prompt and output are tokenised as one text, as in training."""

    @abstractmethod
    def _tokens(self, continuations: Sequence[Continuation]) -> list[Tokens]: ...

    @abstractmethod
    def _identity(self) -> Any:
        """Return what decides the probabilities, as JSON. It holds no secret."""

    def _announce(self, continuations: Iterable[Continuation]) -> None:  # noqa: B027
        """Say what these will cost, or refuse them."""


def joined_error(continuation: Continuation) -> EvaluatorError:
    prompt, output = continuation
    return EvaluatorError(
        f"One token spans the end of the prompt, {prompt[-20:]!r}, and the start of the output "
        f"{output!r:.40}, so the output has no probability of its own. End the prompt at the end "
        "of a word, and put one space between the two."
    )
