"""The commented YAML that ``tdahub init`` writes."""

import re
import sys
import textwrap
from typing import Any

import yaml

from tdahub.benchmarks.core.registry import TASK_CLASSES
from tdahub.data.table import Table
from tdahub.objectives.resolving import resolve_objective
from tdahub.scaffold.starting_points import tasks_for

_SHOWN = 20
_NOTES = {
    "categorical": "Categories, exactly as written.",
    "chat": "Rows are written in the model's chat template, and the assistant's turns are learnt.",
    "part": "This stretch of a shuffle. Each class has its share, and equal inputs stay together.",
    "chat_template": "The model's own template writes no tools, so this one takes its place.",
    "missing": "fill, or drop to leave out the rows that lack a value.",
    "transforms": "Every image is brought to one mode and size.",
}


def summary(
    train: Table, held_out: int, objective: str | None, left_out: dict[str, str]
) -> list[str]:
    """Say how the rows were read, and why each column was `left_out`."""
    coding = train.coding
    assert coding
    label = _quoted(coding.label or "")
    lines = [f"{len(train):,} training rows and {held_out:,} held out."]
    if classes := coding.classes:
        lines.append(f"Classes, from {label}: {_some(classes, numbered=True)}.")
        if not objective and len(classes) > 10 and all(map(str.isdecimal, classes)):
            lines.append("If they are measurements, give init --objective regression.")
    for target in coding.targets:
        lines.append(f"The objective is {objective}, and the target is {label}.")
        if target.std:
            lines[-1] += f" It is standardised: mean {target.mean:.6g}, deviation {target.std:.6g}."
    if coding.missing == "fill":
        lines.append(
            "Missing values: a number becomes the training rows' median, and a category one "
            "of its own. Rows without their label or text are left out."
        )
    columns = {
        "Standardised": [c.name for c in coding.columns if c.mean is not None],
        "One-hot coded": [c.name for c in coding.columns if c.categories is not None],
        "Read as it is": [c.name for c in coding.columns if not c.changes_values],
    }
    lines += [f"{how}: {_some(names)}." for how, names in columns.items() if names]
    reasons = list(left_out.items())
    lines += [f"Left out: {_quoted(name)} {reason}." for name, reason in reasons[:_SHOWN]]
    if len(reasons) > _SHOWN:
        lines.append(f"Left out: {len(reasons) - _SHOWN:,} more.")
    return lines


def card_text(card: dict[str, Any], about_rows: list[str]) -> str:
    task, objective = card["task"], card["objective"]
    able = tasks_for(resolve_objective(objective or "classification"))
    others = ", ".join(other for other in able if other != task)
    lines = [
        "# A tdahub card: the recipe of a benchmark. `tdahub build` on this file builds it.",
        f"id: {_flow(card['id'])}",
        "",
        *_comment(f"Score: {TASK_CLASSES[task].summary}"),
        *_comment(f"`tdahub init --task` also takes {others}."),
        f"task: {task}",
        f"task_args: {_flow(card['task_args'])}",
        *([f"objective: {_flow(objective)}"] if objective else []),
        "seed: 42",
        "",
        *(line for text in about_rows for line in _comment(text)),
        "# Paths start from this file's folder. The bundle will hold a copy of the rows.",
        *_block("train_dataset", card["train"]),
        "",
        "# Queries come from these rows. They are read and coded as the training rows are.",
        *_block("eval_dataset", card["eval"]),
        "",
        "# A starting point, not tuned: `tdahub info` on the bundle shows how well it learnt.",
        *_block("model", card["model"]),
        *_block("training", card["training"]),
        "",
        "# The bundle goes to <bench_save_dir>/<id>, from the working folder.",
        "bench_save_dir: out",
    ]
    return "\n".join(lines) + "\n"


def _block(key: str, values: dict[str, Any]) -> list[str]:
    lines = [f"{key}:"]
    for name, value in values.items():
        if name in _NOTES and key != "eval_dataset":
            lines.append(f"  # {_NOTES[name]}")
        if name == "chat_template":
            lines += [f"  {name}: |-", *(f"    {line}" for line in value.splitlines())]
        elif len(line := f"  {name}: {_flow(value)}") <= 100 or not isinstance(value, list | dict):
            lines.append(line)
        elif isinstance(value, list):
            lines += [f"  {name}:", *(f"    - {_flow(item)}" for item in value)]
        else:
            lines += [f"  {line}" for line in _block(name, value)]
    return lines


def _flow(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_flow(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_flow, value)) + "]"
    if not isinstance(value, str):
        return str(value).lower()
    is_word = re.fullmatch(r"[A-Za-z_]\w*", value, re.ASCII) and yaml.safe_load(value) == value
    return value if is_word else _quoted(value)


def _quoted(text: str) -> str:
    """Return `text` on one line, with nothing that YAML or a terminal would act on."""
    return yaml.safe_dump(text, default_style='"', allow_unicode=True, width=sys.maxsize).strip()


def _comment(text: str) -> list[str]:
    return [f"# {line}" for line in textwrap.wrap(text, 98, break_on_hyphens=False)]


def _some(items: list[str], *, numbered: bool = False) -> str:
    more = f" and {len(items) - _SHOWN:,} more" if len(items) > _SHOWN else ""
    shown = (f"{k} = " * numbered + _quoted(item) for k, item in enumerate(items[:_SHOWN]))
    return ", ".join(item[:200] for item in shown) + more
