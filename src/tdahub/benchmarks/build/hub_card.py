"""A bundle's README.md, which the Hub shows as its card."""

import re
from typing import Any

from tdahub.benchmarks.core.task import Task
from tdahub.config.card import Card
from tdahub.config.documents import to_yaml
from tdahub.objectives.base import OBJECTIVES
from tdahub.results.verdict import Verdict

_CREDIT = "\n## Credit\n\n"
_AUDIT = "\n## Audit\n\n"
_MOST_CLASSES = 100  # that a card lists


def hub_card(
    task: Task[Any], fingerprint: str, references: dict[str, Any], evidence: dict[str, Any]
) -> str:
    card, specs, explainer = task.card, task.datasets(), task.example_explainer
    own = ", model=make_model" * ("model" in evidence["origin"])
    if card.objective and card.objective.name not in OBJECTIVES:
        own += ", objective=objective"
    metadata: dict[str, Any] = {
        "pretty_name": card.id,
        "tags": ["tdahub", "training-data-attribution", "benchmark", str(task.name)],
        "viewer": False,
    }
    if card.license:
        metadata["license"] = card.license
    figures = [(key, f"{value:,}") for key, value in evidence["rows"].items()]
    figures += [(key, f"{value:.4f}") for key, value in evidence["sanity_check"].items()]
    data = [
        (role, _text(str(specs[role])), f"{entry['rows']:,}", _place(entry))
        for role, entry in references.items()
    ]
    sections = [
        f"---\n{to_yaml(metadata)}---",
        f"# {_text(card.id)}",
        _text(card.description or ""),
        f"A tdahub benchmark for training data attribution. Task: `{task.name}`. "
        f"Model: {_model(task, evidence['origin'])}.",
        f"Objective: {_text(card.objective.name)}." if card.objective else "",
        f"Score: {task.summary}",
        f"The truth was computed elsewhere. Credit: {_text(by)}" if (by := task.credit) else "",
        "## Use",
        "```python\n"
        "from tdahub import Benchmark\n"
        f"from tdahub.explainers import {explainer}\n\n"
        f'bench = Benchmark.load_pretrained("{card.repo_id or card.id}"{own})'
        "  # this repo's id, or this folder\n"
        f"result = bench.evaluate({explainer})\n"
        'print(result["score"], result.ci["score"])\n'
        "```",
        f"Two results compare only if both have the fingerprint `{fingerprint}`.",
        "## Figures",
        _table(("figure", "value"), figures),
        "## Data",
        _table(("role", "source", "rows", "commit"), data),
        _classes(references["train"].get("coding", {}).get("classes")),
    ]
    return "\n\n".join(filter(None, sections)) + "\n"


def with_credit(readme: str, card: Card) -> str:
    """Return a card that ends in its authors and its citation, in place of any earlier ones."""
    authors = f"By {_text(', '.join(card.authors))}.\n\n" if card.authors else ""
    code = "".join(f"    {line}\n" for line in (card.citation or "").splitlines())
    before = readme.partition(_AUDIT)[0].partition(_CREDIT)[0]
    return before + (f"{_CREDIT}{authors}{code}" if authors or code else "")


def with_verdict(readme: str, verdict: Verdict) -> str:
    """Return a card that ends in the audit's `verdict`, in place of any earlier one."""
    reasons = "".join(f"- {_text(reason)}\n" for reason in verdict.reasons)
    before = readme.partition(_AUDIT)[0]
    return f"{before}{_AUDIT}This benchmark {verdict.word} its audit.\n\n{reasons}"


def _model(task: Task[Any], origin: dict[str, str]) -> str:
    card = task.card
    text = _text(str(card.model.args.get("pretrained", card.model.name)))
    if "pretrained" in origin:
        text += f" at `{origin['pretrained']}`"
    if "model" in origin:
        text += ", its author's own class, which the `make_model` below must make"
    if "checkpoints" in origin:
        return f"{text}, from checkpoints that its author had trained already"
    if card.training:
        return f"{text}, trained by the recipe in `config.yaml`"
    return f"{text}, trained by its author's own function" if "train_fn" in origin else text


def _place(entry: dict[str, Any]) -> str:
    return entry.get("revision", "embedded") or "any with the hash in `data.json`"


def _classes(names: list[str] | None) -> str:
    if not names or len(names) > _MOST_CLASSES:
        return ""
    return "Classes: " + ", ".join(
        f"{number} is {_text(name)}" for number, name in enumerate(names)
    )


def _text(text: str) -> str:
    """Return `text` on one line, with nothing that Markdown would read as markup or a link."""
    entities = {"<": "&lt;", ">": "&gt;", "&": "&amp;"}
    return re.sub(
        r"[\\`*\[\]<>&|#!~$@]|\b_|_\b|:(?=//)|(?<=www)\.|^[-+=]|(?<=^\d)[.)]",
        lambda match: entities.get(match[0], f"\\{match[0]}"),
        " ".join(text.split()),
    )


def _table(header: tuple[str, ...], rows: list[Any]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))
