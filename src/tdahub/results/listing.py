"""One line about each benchmark, from its small documents alone. Nothing here needs torch."""

import tempfile
from pathlib import Path
from typing import Any

from tdahub.config import settings
from tdahub.config.builtin import AUDITS, builtin_cards, builtin_folder
from tdahub.config.card import Card, load_card
from tdahub.config.documents import JSON_BYTES, read_json, read_yaml
from tdahub.errors import ConfigError, IntegrityError
from tdahub.results.escaping import one_line
from tdahub.results.layout import number
from tdahub.results.verdict import Outcome
from tdahub.store.bundle import AUDIT, CONFIG, EVIDENCE
from tdahub.store.catalog import CATALOG, shipped_names
from tdahub.store.manifest import MANIFEST
from tdahub.store.results import INDEX, listed_results

HEADINGS = ("task", "model", "rows", "audit", "best stored score")
Line = tuple[str, ...]


def builtin_lines() -> list[Line]:
    """Return the name, the state and the `HEADINGS` of each built-in benchmark."""
    shipped, audits, lines = shipped_names(), read_json(AUDITS, AUDITS.name), []
    for name, path in builtin_cards().items():
        card, folder = load_card(path), CATALOG / name if name in shipped else builtin_folder(name)
        if settings.namespace():
            state = f"in {settings.namespace()}"
        elif folder.is_dir():
            state = "shipped" if name in shipped else "built"
        else:
            state = "not built" if card.auto_build else "needs build"
        lines.append((name, state, *_described(card, folder, audits.get(name))))
    return lines


def hub_lines() -> list[Line]:
    """Return the repo, its access and the `HEADINGS` of each benchmark on the Hub."""
    from tdahub.hub.repo import Repo
    from tdahub.hub.resources import published_benchmarks
    from tdahub.hub.snapshots import Snapshot

    lines = []
    for repo_id, is_private in published_benchmarks(settings.namespace()).items():
        repo = Repo(repo_id, None)
        with tempfile.TemporaryDirectory(prefix="tdahub-") as scratch:
            copy = Snapshot(repo, repo.resolve(), Path(scratch, "copy"), offline=False)
            wanted = copy.listing.keys() & {MANIFEST, CONFIG, EVIDENCE, AUDIT, INDEX}
            copy.fetch(*(name for name in wanted if copy.listing[name].size <= JSON_BYTES))
            try:
                facts = _described(Card.parse(read_yaml(copy.folder / CONFIG), CONFIG), copy.folder)
            except ConfigError:  # Anyone can give a repo the tag.
                facts = ("unreadable",)
        lines.append((repo_id, "private" if is_private else "public", *facts))
    return lines


def _described(card: Card, folder: Path, audit: Any = None) -> Line:
    """Describe the bundle in `folder` if there is one, and else its card with its `audit`."""
    rows, best = card.train_dataset.limit, ""
    try:
        if folder.is_dir():
            rows, best = read_json(folder / EVIDENCE, EVIDENCE)["rows"]["train"], _best(folder)
            audit = read_json(folder / AUDIT, AUDIT) if (folder / AUDIT).is_file() else audit
        passed = Outcome.model_validate(audit).passed if audit else None
        count = "all" if rows is None else f"{rows:,}"
    except (ConfigError, IntegrityError, KeyError, TypeError, ValueError):
        return ("unreadable",)
    model = str(card.model.args.get("pretrained", card.model.name)).rpartition("/")[2]
    verdict = {True: "passes", False: "fails", None: "none"}[passed]
    return tuple(map(one_line, (card.task, model, count, verdict, best)))


def _best(folder: Path) -> str:
    merits = {
        name: (entry.score if entry.higher_is_better else -entry.score, entry.score)
        for name, entry in listed_results(folder).items()
        if entry.score is not None and entry.higher_is_better is not None
    }
    best = max(merits, key=merits.__getitem__, default=None)
    return f"{number(merits[best][1])} {best}" if best else ""
