"""The verdict of an audit, as a bundle, a result or the list of built-in cards stores it."""

from dataclasses import replace
from functools import cache

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from tdahub.benchmarks.core.registry import recipe_differences
from tdahub.config.builtin import builtin_cards, cards_folder
from tdahub.config.card import Card, load_card
from tdahub.config.documents import read_json
from tdahub.errors import IntegrityError
from tdahub.store.bundle import AUDIT, EVIDENCE, Bundle, attach
from tdahub.store.manifest import read_manifest

FORMAT_VERSION = 1
SHIPPED = cards_folder() / "core" / "audits.json"
_OTHER_BUILD = "The audit was of another build of this card."


class Verdict(BaseModel):
    """Of one that fails, the `reasons` are only what went wrong."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)

    format_version: int = Field(default=FORMAT_VERSION, le=FORMAT_VERSION)
    passed: bool
    reasons: list[str] = Field(min_length=1)
    figures: dict[str, float]
    scores: dict[str, float]
    fingerprint: str  # of the build that was audited

    @property
    def word(self) -> str:
        return "passes" if self.passed else "fails"


def verdict_of(bundle: Bundle) -> Verdict | None:
    """Return the bundle's own verdict, or else that of the built-in card that made it."""
    # An audit may have been saved since the bundle was opened.
    bundle = replace(bundle, manifest=read_manifest(bundle.path))
    if AUDIT not in bundle.manifest.files:
        return _inherited(bundle)
    try:
        verdict = Verdict.model_validate(bundle.read_json(AUDIT))
    except ValidationError as error:
        fault = error.errors()[0]
        raise IntegrityError(
            f"Cannot read {AUDIT} of {bundle.card.id}; a newer tdahub may have written it. "
            f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}."
        ) from None
    return verdict if verdict.fingerprint == bundle.fingerprint else None


def _inherited(bundle: Bundle) -> Verdict | None:
    verdict = shipped_verdict(bundle.card)
    if verdict is None or verdict.fingerprint == bundle.fingerprint:
        return verdict
    if "checkpoints" in bundle.read_json(EVIDENCE).get("origin", {}):  # not the card's model
        return None
    return verdict.model_copy(update={"reasons": [*verdict.reasons, _OTHER_BUILD]})


def save_verdict(bundle: Bundle, verdict: Verdict) -> None:
    try:
        attach(bundle.path, AUDIT, verdict.model_dump())
    except OSError as error:
        raise IntegrityError(f"Cannot save the audit in {bundle.path}: {error}.") from error


def shipped_verdict(card: Card) -> Verdict | None:
    """Return what ``scripts/measure/audit_cards.py`` found for `card`, if it is a built-in one."""
    verdict = _shipped().get(card.id)
    if verdict is None or recipe_differences(card, load_card(builtin_cards()[card.id])):
        return None
    return verdict


@cache
def _shipped() -> dict[str, Verdict]:
    return {name: Verdict(**each) for name, each in read_json(SHIPPED, SHIPPED.name).items()}
