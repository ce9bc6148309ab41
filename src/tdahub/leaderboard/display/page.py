"""A board as one static page."""

import base64
import hashlib
import re
from typing import Any

from tdahub.config.documents import to_yaml
from tdahub.errors import ConfigError
from tdahub.hub.repo import Repo
from tdahub.leaderboard.display.cost_plot import cost_plot
from tdahub.leaderboard.display.joining import steps
from tdahub.leaderboard.display.layout import seconds_text, views
from tdahub.report.escaping import one_line
from tdahub.report.pages import environment
from tdahub.report.tables import number

# Hides the tables before they are laid out, which with hundreds of entries takes seconds.
_BEFORE_LAYOUT = 'document.documentElement.className = "scripted";'
_LINK = re.compile(r"https?://[a-z0-9.-]+(:\d+)?(/[\w.~%/?#=&+:@-]*)?", re.IGNORECASE | re.ASCII)


def render(document: dict[str, Any], *, beside_files: bool = False) -> str:
    """Return the page of a `standings` document. It loads nothing, and runs only its own script.

    A page that lies `beside_files`, in the folder of its board, links to them by their paths.
    """
    templates = environment("tdahub.leaderboard.display")
    templates.filters.update(number=number, seconds=seconds_text, pairs=_pairs)
    templates.tests["link"] = _LINK.fullmatch
    scripts = [_BEFORE_LAYOUT, templates.get_template("board.js").render()]
    hashes = (base64.b64encode(hashlib.sha256(s.encode()).digest()).decode() for s in scripts)
    where = document["location"], document["install"], document["on_hub"]
    bench_id, table = next(iter(document["benchmarks"].items()))
    return templates.get_template("board.html").render(
        document=document,
        title=document["title"],
        views=views(document),
        cost_plot=cost_plot,
        steps=steps(*where, bench_id, table["shape"]),
        beside_files=beside_files,
        scripts=scripts,
        script_hashes=list(hashes),
    )


def _pairs(values: dict[str, Any]) -> str:
    return ", ".join(f"{key}={value}" for key, value in values.items())


def push(html: str, title: str, space_id: str, private: bool, token: str | None) -> None:
    """Make `html` the page of a static Space, which is private if the board is."""
    space = Repo(space_id, token, kind="space")
    space.prepare(private or None)
    head = space.resolve()
    listing, files = space.files(head), {"index.html": html.encode()}
    if "README.md" in listing:
        if not re.search(
            rb"(?m)^sdk: *static", space.read(head, "README.md", listing["README.md"])
        ):
            raise ConfigError(f"{space_id} is not a static Space. Name a new one for the page.")
    else:
        metadata = to_yaml({"title": one_line(title), "sdk": "static"})
        files["README.md"] = f"---\n{metadata}---\n".encode()
    space.commit(files, "Render the leaderboard", parent=head)
