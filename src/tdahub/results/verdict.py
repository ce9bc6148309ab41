"""The verdict of an audit, as a bundle, a result or the list of built-in cards stores it."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from tdahub.results.glossary import AUDITS_OWN

# It also rises whenever an audit gains trivial scores, as an earlier pass then says too little.
FORMAT_VERSION = 3
_EARLIER = "It passed an earlier audit, which tried fewer trivial scores. Audit it again."


class Outcome(BaseModel):
    """Of one that fails, the `reasons` are only what went wrong.

    `passed` is None for the pass of an earlier audit. What failed that audit fails this one too.
    """

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)

    format_version: int = Field(default=2, le=FORMAT_VERSION)  # Older boards lack it.
    passed: bool | None
    reasons: list[str] = Field(min_length=1)

    @model_validator(mode="after")
    def _without_earlier_pass(self) -> Self:
        if self.passed and self.format_version < FORMAT_VERSION:
            vars(self).update(passed=None, reasons=[_EARLIER])  # The model is frozen.
        return self


class Verdict(Outcome):
    """An outcome with the scores behind it."""

    figures: dict[str, float]
    scores: dict[str, float]
    fingerprint: str  # of the build that was audited
    # Format 1 lacks the rest.
    queries: int | None = None
    arguments: dict[str, dict[str, Any]] = {}  # of each method in `scores`
    data: dict[str, str] = {}  # the hash of the rows, by role

    @property
    def word(self) -> str:
        return {True: "passes", False: "fails", None: "has yet to pass"}[self.passed]

    @property
    def findings(self) -> str:
        is_scored = self.scores and self.passed is not None
        return " ".join([*self.reasons, AUDITS_OWN] if is_scored else self.reasons)

    def note_on(self, benchmark: str = "This benchmark") -> str:
        """Return what a table says of it."""
        return f"{benchmark} {self.word.replace('fails', 'FAILS')} its audit. {self.findings}"

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_unset=True)
