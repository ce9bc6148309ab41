"""BibTeX for the data, model, truth and task of a benchmark, and for the built-in methods."""

from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path

from tdahub.config.card import Card
from tdahub.config.local_paths import data_sections
from tdahub.results.escaping import latex, one_line


def bibtex(cards: Iterable[Card], methods: Iterable[str] = ()) -> str:
    """Return each entry once, under comments that say what it is cited for.

    What has no entry gets the comment alone, so that nobody takes the list for complete.
    """
    cited: dict[str, list[str]] = {}
    uses = [("software", "tdahub")]
    for card in cards:
        uses += _uses(card)
        if own := card.citation or _entry_of(card):
            cited.setdefault(own, []).append(f"benchmark: {card.id}")
    for role, name in dict.fromkeys([*uses, *(("method", method) for method in methods)]):
        known = _entries().get(role, [])
        found = [entry for pattern, entry in known if fnmatchcase(name, pattern)]
        for entry in found or ["% tdahub has no entry for the above."]:
            cited.setdefault(entry, []).append(f"{role}: {name}")
    blocks = ([*map(_comment, reasons), entry] for entry, reasons in cited.items())
    return "\n\n".join("\n".join(block) for block in blocks) + "\n"


def _uses(card: Card) -> Iterator[tuple[str, str]]:
    for _, data in data_sections(card.to_dict()):
        yield "data", "/".join(filter(None, [data["source"], data.get("config")]))
    if pretrained := card.model.args.get("pretrained"):
        yield "model", str(pretrained)
    if card.objective and card.objective.name in dict(_entries()["objective"]):
        yield "objective", card.objective.name
    if card.id in dict(_entries()["setting"]):
        yield "setting", card.id
    elif isinstance(truth := card.task_args.get("truth"), dict) and "credit" in truth:
        yield "truth", str(truth["credit"])
    yield "task", card.task


def _entry_of(card: Card) -> str | None:
    """Return an entry for a benchmark that names its authors and no paper."""
    if not card.authors:
        return None
    # BibTeX counts a brace even after a backslash.
    authors = " and ".join(latex(name.replace("{", "").replace("}", "")) for name in card.authors)
    title = f"{{{latex(card.id)}}}: A Benchmark for Training Data Attribution"
    return f"@misc{{{card.id},\n  author = {{{authors}}},\n  title = {{{title}}},\n}}"


def _comment(text: str) -> str:
    # BibTeX starts an entry at any @, even after a %.
    return f"% {one_line(text).replace('@', ' at ')}"


@cache
def _entries() -> dict[str, list[tuple[str, str]]]:
    """Return, by role, each pattern of names with an entry that is cited for them."""
    _, *blocks = Path(__file__).with_suffix(".bib").read_text("utf-8").strip().split("\n\n")
    entries: dict[str, list[tuple[str, str]]] = {}
    for block in blocks:
        comments, _, entry = block.partition("\n@")
        for comment in comments.splitlines():
            role, _, patterns = comment.removeprefix("% ").partition(": ")
            entries.setdefault(role, []).extend((each, f"@{entry}") for each in patterns.split())
    return entries
