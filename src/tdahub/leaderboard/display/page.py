"""A board as one static page, and the cards of its Hub repos."""

import base64
import hashlib
import re
import shlex
from typing import Any

from tdahub.config.documents import to_yaml
from tdahub.errors import ConfigError
from tdahub.hub.repo import Repo
from tdahub.leaderboard.display.layout import views
from tdahub.leaderboard.storage.base import Place
from tdahub.leaderboard.storage.formats import Board
from tdahub.report.escaping import markdown, one_line
from tdahub.report.pages import environment
from tdahub.report.tables import number

# Hides the tables before they are laid out, which with hundreds of entries takes seconds.
_BEFORE_LAYOUT = 'document.documentElement.className = "scripted";'


def render(document: dict[str, Any], place: Place) -> str:
    """Return the page of a `standings` document. It loads nothing, and runs only its own script."""
    templates = environment("tdahub.leaderboard.display")
    templates.filters["number"] = number
    scripts = [_BEFORE_LAYOUT, templates.get_template("board.js").render()]
    hashes = (base64.b64encode(hashlib.sha256(s.encode()).digest()).decode() for s in scripts)
    return templates.get_template("board.html").render(
        document=document,
        title=document["title"],
        views=views(document),
        board=_argument(place),
        in_folder=bool(place.folder),
        scripts=scripts,
        script_hashes=list(hashes),
    )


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


def board_readme(board: Board, place: Place) -> bytes:
    rows = [
        f"| {pin.id} | {pin.kind} | {' × '.join(f'{size:,}' for size in pin.shape)} | "
        f"{pin.max_bytes:,} | {f'{pin.repo_id}@{pin.commit}' if pin.repo_id else 'copied here'} |"
        for pin in board.benchmarks
    ]
    name = _argument(place)
    lines = [
        *([] if place.folder else ["---", "tags: [tdahub-leaderboard]", "viewer: false", "---"]),
        f"# {markdown(board.title)}\n",
        "A leaderboard for training data attribution. Entries submit attributions, and "
        "`tdahub leaderboard review` recomputes every score. Never merge a pull request here.\n",
        "| benchmark | truth | attributions | most bytes | version |",
        "|---|---|---|---|---|",
        *rows,
        f"\n    tdahub leaderboard show {name}",
        f"    tdahub submit {name} --name ENTRY -e EXPLAINER",
        f"    tdahub export {name}",
        f"    tdahub submit {name} --name ENTRY --attributions {board.benchmarks[0].id}=FILE\n",
    ]
    return "\n".join(lines).encode()


def _argument(place: Place) -> str:
    """A folder's path is not shown: the page may be published, and the folder moved."""
    return "BOARD" if place.folder else shlex.quote(place.name)
