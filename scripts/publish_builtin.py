"""Build the built-in benchmarks and publish each as NAMESPACE/<name>.

Finished builds are reused and unchanged content is not pushed again, so after an interruption the
same command goes on where it stopped. Without patterns it takes every card, the slow ones too.
"""

import argparse
import sys
from fnmatch import fnmatch

from tdahub import Benchmark
from tdahub.benchmarks.location import build_target
from tdahub.config import settings
from tdahub.config.builtin import builtin_cards
from tdahub.errors import HubError, TdahubError


def main(words: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("namespace", help="a Hub user or organization that you may write to")
    parser.add_argument("patterns", nargs="*", default=["*"], help="names, such as 'digits_*'")
    parser.add_argument("--version", help="the tag; by default each repo's next vN")
    parser.add_argument("--private", action="store_true", default=None)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args(words)
    cards = builtin_cards()
    for pattern in args.patterns:
        if not any(fnmatch(name, pattern) for name in cards):
            parser.error(f"no built-in benchmark matches {pattern!r}; see `tdahub list`")
    names = [name for name in cards if any(fnmatch(name, pattern) for pattern in args.patterns)]
    if settings.data_mirror():
        print("TDAHUB_DATA_MIRROR is set: its rows are embedded and published.", file=sys.stderr)
    failed = []
    for name in names:
        card, folder = build_target(name)
        try:
            bench = Benchmark.train_and_push_to_hub(
                card.model_copy(update={"bench_save_dir": folder.parent}),
                repo_id=f"{args.namespace}/{name}",
                version=args.version,
                private=args.private,
                device=args.device,
            )
            print(bench.repo_id, bench.commit, flush=True)
        except TdahubError as error:
            print(f"Error in {name}: {error}", file=sys.stderr)
            if isinstance(error, HubError):  # the others would meet the same token and network
                return 1
            failed.append(name)
    if failed:
        print(f"Not published: {', '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
