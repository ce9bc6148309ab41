"""The verdict of an audit, as a bundle, a result or the list of built-in cards stores it."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from tdahub.results.glossary import AUDITS_OWN

FORMAT_VERSION = 2


class Verdict(BaseModel):
    """Of one that fails, the `reasons` are only what went wrong."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)

    format_version: int = Field(le=FORMAT_VERSION)
    passed: bool
    reasons: list[str] = Field(min_length=1)
    figures: dict[str, float]
    scores: dict[str, float]
    fingerprint: str  # of the build that was audited
    # Format 1 lacks the rest.
    queries: int | None = None
    arguments: dict[str, dict[str, Any]] = {}  # of each method in `scores`
    data: dict[str, str] = {}  # the hash of the rows, by role

    @property
    def word(self) -> str:
        return "passes" if self.passed else "fails"

    @property
    def findings(self) -> str:
        return " ".join([*self.reasons, AUDITS_OWN] if self.scores else self.reasons)

    @property
    def note(self) -> str:
        """What a table says of it."""
        return f"This benchmark {'passes' if self.passed else 'FAILS'} its audit. {self.findings}"

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_unset=True)
