"""``tdahub push``."""

from pathlib import Path
from typing import Annotated

import typer


def push(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A built bundle.")],
    repo_id: Annotated[str, typer.Argument(metavar="REPO", help="A Hub repo, as org/name.")],
    version: Annotated[
        str | None, typer.Option(help="The tag of this version; by default the next vN.")
    ] = None,
    private: Annotated[
        bool, typer.Option("--private", help="Make a new repo private; refuse a public one.")
    ] = False,
) -> None:
    """Publish a bundle as one tagged commit, and print the commit's sha.

    The token is HF_TOKEN, or the one that `hf auth login` stored.
    """
    from tdahub.benchmarks.publish.publishing import push_bundle

    print(push_bundle(folder.expanduser(), repo_id, version=version, private=private or None))
