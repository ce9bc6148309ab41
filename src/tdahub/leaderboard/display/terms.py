"""What the words on a board mean."""

from typing import Any

from tdahub.report.glossary import TOP_K

Plain = dict[str, Any]

KINDS = {
    "sealed": "Ranked against retrained models that are not published, so nobody can fit them.",
    "retrained": "Review retrains on the rows that an entry chose, so there is no truth to fit.",
    "open": "The truth is public, so an entry could be fitted to it without attributing.",
    "diagnostic": "A diagnostic, never ranked.",
}
TERMS = {
    "Rank": "A new rank starts where an entry is beaten beyond noise, on the same queries, by one "
    "of the rank above. Its row says by which. Brackets hold 95 % intervals.",
    "Sealed score": "The score against truth that only the keeper has. It decides the rank.",
    "Public score": "The score against the published truth, which anyone can compute, and fit.",
    "Noise ceiling": "What a perfect predictor would score, given the noise of retraining.",
    "Baseline": "A trivial score that ignores the model or the query, added by the board: the best "
    "of its family on other queries. A method has shown something only if it beats them all.",
    "Flagged": "Its public score exceeds its sealed score beyond noise, as it would if it had been "
    "fitted to the public truth. It keeps its rank.",
    "Identical": "An earlier entry sent the same file. The same method gives that, as does a copy.",
    "Seconds": "Self-reported, each on its submitter's own hardware.",
    "Set-up": "The seconds until a first query is answered. The rest is shared among the queries.",
}


def terms_of(rows: list[Plain], kind: str, ceiling: float | None) -> dict[str, str]:
    """Return the terms that a table of these `rows` uses."""

    def some(key: str) -> bool:
        return any(row.get(key) for row in rows)

    used = {
        "Rank": some("rank"),
        "Sealed score": kind == "sealed",
        "Public score": kind == "sealed",
        "Noise ceiling": ceiling is not None,
        "Baseline": some("baseline"),
        "Flagged": some("flagged"),
        "Identical": some("same_as"),
        "Seconds": True,
        "Set-up": some("setup_seconds"),
    }
    return {term: TERMS[term] for term in TERMS if used[term]} if rows else {}


def k_text(summary: str, k: list[int]) -> str | None:
    values = f": {', '.join(map(str, k))}" if k else ""
    return f"Here k is {TOP_K}{values}." if "top k" in summary else None


def audit_text(audit: Plain | None) -> str:
    if audit is None:
        return "Not audited, so a score that ignores the model or the query might win it."
    verdict = "found" if audit["passed"] else "could not show"
    return f"An audit {verdict} that it takes attribution to win. {' '.join(audit['reasons'])}"
