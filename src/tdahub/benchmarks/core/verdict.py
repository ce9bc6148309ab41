"""The verdict that belongs to a bundle: its own, or the one that ships with its card."""

from dataclasses import replace
from functools import cache

from pydantic import ValidationError

from tdahub.benchmarks.core.provenance import data_hashes
from tdahub.benchmarks.core.registry import recipe_differences
from tdahub.config.builtin import AUDITS, builtin_cards
from tdahub.config.card import Card, load_card
from tdahub.config.documents import read_json
from tdahub.errors import IntegrityError
from tdahub.results.verdict import Verdict
from tdahub.store.bundle import AUDIT, EVIDENCE, Bundle, attach, attached_name
from tdahub.store.manifest import read_manifest

_OTHER_BUILD = "The audit was of another build of this card."
# With any of these in its origin, a build is not of the card's own model.
_USERS = {"checkpoints", "model", "registered_model", "train_fn", "objective", "task"}


def verdict_of(bundle: Bundle) -> Verdict | None:
    """Return the bundle's own verdict, or else that of the built-in card that made it."""
    return saved_verdict(bundle) or _inherited(bundle)


def saved_verdict(bundle: Bundle) -> Verdict | None:
    # An audit may have been saved since the bundle was opened.
    bundle = replace(bundle, manifest=read_manifest(bundle.path))
    if not (name := attached_name(bundle.manifest, AUDIT)):
        return None
    try:
        verdict = Verdict.model_validate(bundle.read_json(name))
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
    origin = bundle.read_json(EVIDENCE).get("origin", {})
    if verdict.data != data_hashes(bundle) or origin.keys() & _USERS:
        return None
    return verdict.model_copy(update={"reasons": [*verdict.reasons, _OTHER_BUILD]})


def save_verdict(bundle: Bundle, verdict: Verdict) -> None:
    try:
        attach(bundle.path, AUDIT, verdict.to_dict())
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
    return {name: Verdict(**each) for name, each in read_json(AUDITS, AUDITS.name).items()}
