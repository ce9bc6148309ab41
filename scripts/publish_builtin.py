"""Publish the shipped benchmarks as NAMESPACE/<name>, a board on the suites, and its page.

The bundles go as they are, with their fingerprints and stored results. The board is NAMESPACE/board
and its Space is NAMESPACE/leaderboard. Unchanged content is not pushed again, and a board that
exists keeps its entries, so after an interruption the same command goes on where it stopped.

Patterns choose among all built-in cards. One that is not shipped is built here, and joins no board.
"""

import argparse
import sys
import tempfile
from fnmatch import fnmatch
from pathlib import Path

from tdahub import Benchmark
from tdahub.benchmarks.location import build_target
from tdahub.benchmarks.publication import push_bundle
from tdahub.config import settings
from tdahub.config.builtin import builtin_cards, builtin_suites, expand_suites
from tdahub.config.card import load_card
from tdahub.errors import HubError, TdahubError
from tdahub.hub.versions import Destination
from tdahub.leaderboard import Leaderboard
from tdahub.leaderboard.export import is_board
from tdahub.store.catalog import shipped_names, unpacked


def publish(name: str, args: argparse.Namespace) -> str:
    """Push one benchmark, and return its repo at that commit."""
    repo_id = f"{args.namespace}/{name}"
    if name in shipped_names():
        destination = Destination(repo_id, args.version, args.private)
        return f"{repo_id}@{push_bundle(unpacked(name).path, destination)}"
    if settings.data_mirror():
        print(f"{name} holds and publishes any rows from TDAHUB_DATA_MIRROR.", file=sys.stderr)
    card, folder = build_target(name)
    bench = Benchmark.train_and_push_to_hub(
        card.model_copy(update={"bench_save_dir": folder.parent}),
        repo_id=repo_id,
        version=args.version,
        private=args.private,
        device=args.device,
    )
    return f"{repo_id}@{bench.commit}"


def belongs_on_the_board(name: str) -> bool:
    """Only the suites have passed their audits, and a board takes no attributions by token."""
    unit = load_card(builtin_cards()[name]).task_args.get("unit")
    return name in expand_suites(builtin_suites()) and unit != "token"


def publish_board(benchmarks: list[str], args: argparse.Namespace) -> None:
    name, space = f"{args.namespace}/board", f"{args.namespace}/leaderboard"
    Destination(name, None, args.private).open()  # which makes the repo if it is missing
    if is_board(name):
        Leaderboard(name).add(benchmarks)
    board = Leaderboard.init(
        name, benchmarks, title="The tdahub leaderboard", install=args.install, private=args.private
    )
    with tempfile.TemporaryDirectory() as scratch:
        board.render(Path(scratch, "index.html"), space=space)
    print(f"The board is {name}, and its Space is {space}.")


def main(words: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("namespace", help="a Hub user or organization that you may write to")
    parser.add_argument("patterns", nargs="*", help="names, such as 'digits_*'")
    parser.add_argument("--version", help="the tag; by default each repo's next vN")
    parser.add_argument("--install", help="what the board's visitors give to pip install")
    parser.add_argument("--private", action="store_true", default=None)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args(words)
    cards, patterns = builtin_cards(), args.patterns or shipped_names()
    for pattern in patterns:
        if not any(fnmatch(name, pattern) for name in cards):
            parser.error(f"no built-in benchmark matches {pattern!r}; see `tdahub list`")
    on_board, failed = [], []
    for name in (name for name in cards if any(fnmatch(name, each) for each in patterns)):
        try:
            print(published := publish(name, args), flush=True)
            on_board += [published] if belongs_on_the_board(name) else []
        except TdahubError as error:
            print(f"Error in {name}: {error}", file=sys.stderr)
            if isinstance(error, HubError):  # the others would meet the same token and network
                return 1
            failed.append(name)
    try:
        if on_board:
            publish_board(on_board, args)
    except TdahubError as error:
        print(f"Error in the board: {error}", file=sys.stderr)
        failed.append("the board")
    if failed:
        print(f"Not published: {', '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
