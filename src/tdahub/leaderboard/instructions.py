"""The commands that a visitor copies: to take part in a board, and to repeat an entry."""

import json
import re
import shlex
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from tdahub._version import __version__
from tdahub.config.documents import parse_yaml
from tdahub.errors import ConfigError
from tdahub.leaderboard.formats import Board, Submission
from tdahub.leaderboard.place import Place
from tdahub.results.escaping import markdown, one_line

_UNKNOWN = "BOARD"
# What is recorded in place of a path, a secret, an object or a number that JSON lacks.
_PLACEHOLDER = re.compile(r'"(<[^"]*>|-?inf|nan)"')
_OWN_METHOD = """\
import torch
from tdahub import Explainer

class Mine(Explainer):
    def explain(self, test_data, targets):
        # A score for each query and training row. The model is self.model.
        return torch.rand(len(targets), len(self.train_dataset))"""
_FROM_EXPORT = """\
import numpy as np

queries = np.load("export/{id}/queries.npz")
scores = np.random.random({shape})  # yours go here
np.savez("scores.npz", attributions=scores, query_ids=queries["query_ids"])"""


def location_of(board: Board, place: Place) -> str | None:
    """A folder's path is shown only if its keeper gave it, as the page may be published."""
    return board.location or (None if place.folder else place.name)


def steps(
    location: str | None, install: str | None, on_hub: bool, bench_id: str, shape: Sequence[int]
) -> dict[str, list[tuple[str, str]]]:
    """Return how to take part: by heading, paragraphs that each lead to some code.

    One benchmark and the shape of its attributions are the example.
    """
    board = shlex.quote(one_line(location)) if location else f'"${_UNKNOWN}"'
    submit = f"tdahub submit {board} --name ENTRY"
    how = "Install tdahub with Python 3.11 or newer."
    if not install:
        how += (
            " This board does not say where it is, so ask the board's keeper for the source code "
            f"of version {__version__}, and run this in its folder."
        )
    setup = [(how, f"pip install {shlex.quote(one_line(install or '.'))}")]
    if on_hub:
        setup.append(("Log in with a token that may open pull requests.", "hf auth login"))
    if not location:  # The page's script fills this in, if it is opened from that folder.
        where = "Name the board's folder, which holds board.json. Its keeper knows where it is."
        setup.append((where, f"{_UNKNOWN}=path/to/the/board"))
    built_in = (
        "Replace ENTRY with a name of your choice. The command runs the method on every benchmark, "
        "prints its public scores and sends the attributions. The entry is on the board after its "
        "keeper's next review."
    )
    export = (
        "Export the training rows, queries and weights. Each benchmark's export.json describes "
        "its model, and the shape to submit."
    )
    own = [("Save this as mine.py.", _OWN_METHOD), ("Submit it.", f"{submit} -e mine:Mine")]
    script = _FROM_EXPORT.format(id=bench_id, shape=tuple(shape))
    return {
        "Install": setup,
        "Submit a built-in method": [(built_in, f"{submit} -e grad_dot")],
        "Submit a method of your own": own,
        "Submit from any other framework": [
            (export, f"tdahub export {board}"),
            ("Compute and save the attributions.", script),
            ("Submit a file for each benchmark.", f"{submit} --attributions {bench_id}=scores.npz"),
        ],
    }


def command_of(entry: Submission, board: Board, location: str | None) -> str | None:
    """Return the commands that print the entry's public scores, if they can repeat its run."""
    if (run := entry.run) is None or not all(map(_can_be_typed, run.arguments.items())):
        return None
    copies, by_draw = f"{location or _UNKNOWN}/benchmarks", defaultdict(list)
    for pin in (pin for pin in board.benchmarks if pin.id in entry.attributions):
        source = f"{pin.repo_id}@{pin.commit}" if pin.repo_id else f"{copies}/{pin.id}"
        by_draw[pin.max_eval_n or len(pin.query_ids), pin.eval_seed].append(source)
    method = ["-e", run.explainer]
    for key, value in run.arguments.items():
        method += ["--set", f"{run.explainer}.{key}={_typed(value)}"]
    batches = [f"--batch-size={run.batch_size}"] if run.batch_size else []
    commands = []
    for (most, eval_seed), sources in by_draw.items():
        options = [f"--max-eval-n={most}", f"--eval-seed={eval_seed}", f"--seed={run.seed}"]
        commands.append(shlex.join(["tdahub", "evaluate", *sources, *method, *options, *batches]))
    return "\n".join(commands)


def _typed(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _can_be_typed(argument: tuple[str, Any]) -> bool:
    """Return whether ``--set`` would give the explainer the value that its submitter gave it."""
    key, value = argument
    text = _typed(value)
    if not (key.isidentifier() and text.isprintable()) or _PLACEHOLDER.search(text):
        return False
    try:
        return parse_yaml(text, key) == value
    except ConfigError:
        return False


def board_readme(board: Board, place: Place) -> bytes:
    lines = [
        *([] if place.folder else ["---", "tags: [tdahub-leaderboard]", "viewer: false", "---"]),
        f"# {markdown(board.title)}\n",
        "A leaderboard for training data attribution. Entries submit attributions, and "
        "`tdahub leaderboard review` recomputes every score. Never merge a pull request here. "
        "`board.json` pins its benchmarks, and `tdahub leaderboard show` prints its tables.",
    ]
    location, first = location_of(board, place), board.benchmarks[0]
    how = steps(location, board.install, not place.folder, first.id, first.shape)
    for title, parts in how.items():
        lines.append(f"\n## {title}")
        lines += [f"\n{text}\n\n```\n{code}\n```" for text, code in parts]
    return "\n".join([*lines, ""]).encode()
