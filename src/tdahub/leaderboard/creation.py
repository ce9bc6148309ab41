"""A new board, and a board that gains benchmarks or is described anew."""

from collections.abc import Mapping, Sequence
from typing import Any

from tdahub._progress import notice
from tdahub.benchmarks.benchmark import Benchmark, loaded_of
from tdahub.benchmarks.core.loaded import LoadedBenchmark
from tdahub.benchmarks.core.rows import Draw
from tdahub.benchmarks.evaluate.stored_results import stored_comparison
from tdahub.benchmarks.loader import load
from tdahub.benchmarks.location import Located, locate
from tdahub.errors import ConfigError
from tdahub.hub.repo import Content
from tdahub.leaderboard.formats import BOARD, MAX_BENCHMARKS, SCORES, Board, Ledger, Pin, Ranking
from tdahub.leaderboard.instructions import board_readme
from tdahub.leaderboard.pins import check_task, pin_of
from tdahub.leaderboard.place import BoardState, PathLike, Place, read_state
from tdahub.leaderboard.scorekeeper import ranking, stored_marks
from tdahub.leaderboard.sealed import remember_sealed
from tdahub.store.manifest import MANIFEST, read_manifest

MAX_FILE_BYTES = 2 * 2**30
Given = Sequence[Benchmark | PathLike]


class _Pinned:
    """Benchmarks that were found fit for a board, with their copies and their stored results.

    `draw` has the `max_eval_n` and `eval_seed` that the keeper chose, if any.
    """

    def __init__(self, place: Place, benchmarks: Given, draw: Mapping[str, Any]) -> None:
        if not 1 <= len(benchmarks) <= MAX_BENCHMARKS:
            raise ConfigError(
                f"A board has 1 to {MAX_BENCHMARKS} benchmarks, not {len(benchmarks)}."
            )
        self._place = place
        self.pins: dict[str, Pin] = {}
        self.files: dict[str, Content] = {}
        self.rankings: dict[str, Ranking] = {}
        unsealed = []
        for given in benchmarks:
            if isinstance(given, Benchmark):
                bench = loaded_of(given)
            else:
                bench = load(locate(given, token=place.token, build_on="cpu"))
            pin = self._take(bench, draw)
            if bench.task.retrains and not (pin.seal or bench.task.credit):
                unsealed.append(pin.id)
        if unsealed:
            notice(
                f"There is no sealed truth for {', '.join(unsealed)}, so an entry can fit the "
                "public truth without attributing anything. To prevent that, build with "
                "task_args.sealed_subsets, or sealed_rows for leave-one-out."
            )

    def _take(self, bench: LoadedBenchmark, chosen: Mapping[str, Any]) -> Pin:
        stored = next(iter(stored_comparison(bench.bundle).results.values()), None)
        usual = {"max_eval_n": stored.max_eval_n, "eval_seed": stored.eval_seed} if stored else {}
        pin = pin_of(bench, draw := Draw(**{**usual, **chosen}))
        _check_fit(pin, self._place, self.pins)
        check_task(bench, queries := bench.queries(draw))
        if bench.task.scoring_plan(bench, queries):  # Review has none of the user's objects.
            load(Located(bench.bundle, token=self._place.token)).retraining()
        self.pins[pin.id] = pin
        remember_sealed(pin, bench.bundle.path)
        if marks := stored_marks(pin, bench):
            self.rankings[pin.id] = ranking(marks, {})
        elif stored:
            notice(
                f"The board will not show the stored results of {pin.id}, which are of its public "
                f"truth on {stored.scored_on}, with eval_seed={stored.eval_seed}."
            )
        if self._place.folder and not pin.repo_id:
            # A copy, so that the board outlives the cache and anyone who can read it can submit.
            # The manifest is read anew, as an audit may have joined it since the bundle was opened.
            source, copy = bench.bundle.path, f"benchmarks/{pin.id}"
            held = self._place.folder / copy / MANIFEST
            if not held.is_file() or held.read_bytes() != (source / MANIFEST).read_bytes():
                names = (*read_manifest(source).files, MANIFEST)
                self.files |= {f"{copy}/{name}": source / name for name in names}
        return pin


def create(
    place: Place,
    benchmarks: Given,
    said: Mapping[str, str],
    draw: Mapping[str, Any],
    private: bool | None,
) -> None:
    """Make a board, or renew what describes one. `said` has its title, location or install."""
    pinned = _Pinned(place, benchmarks, draw)
    title = place.folder.resolve().name if place.folder else place.name
    pins = list(pinned.pins.values())
    board = Board.parse({"title": title, **said, "benchmarks": pins}, "The board")
    if place.folder and not (place.folder / BOARD).exists():
        _check_empty(place, [path.name for path in place.folder.glob("*")], "inbox", "benchmarks")
    place.prepare(private)
    tree = place.head()
    if BOARD not in tree.sizes:
        _check_empty(place, list(tree.sizes))
        files = pinned.files | {"README.md": board_readme(board, place), BOARD: board.to_bytes()}
        if pinned.rankings:
            files[SCORES] = Ledger(board=board.key, benchmarks=pinned.rankings).to_bytes()
        place.commit(files, "Start the leaderboard", parent=tree.revision)
        return
    state = read_state(place)
    if new := pinned.pins.keys() - state.board.pins.keys():
        raise ConfigError(
            f"{place.name} is already a board, of other benchmarks. Give the new board another "
            f"name, or let this one gain {min(new)} with `tdahub leaderboard add`."
        )
    _change(place, state, pinned, said, "Describe the board anew")


def add(place: Place, benchmarks: Given, draw: Mapping[str, Any]) -> None:
    """Pin further benchmarks. The entries, their scores and the open pull requests stay."""
    read_state(place)  # Loading benchmarks may take long, so a wrong name is refused first.
    pinned = _Pinned(place, benchmarks, draw)
    place.prepare()
    _change(place, read_state(place), pinned, {}, "Add benchmarks")


def _change(
    place: Place, state: BoardState, pinned: _Pinned, said: Mapping[str, str], message: str
) -> None:
    held = {pin.id.lower(): pin for pin in state.board.benchmarks}
    for pin in pinned.pins.values():
        if (old := held.get(pin.id.lower(), pin)).key != pin.key:
            raise ConfigError(
                f"{place.name} is already a board, with another version of {old.id} or other "
                f"queries: it has the fingerprint {old.fingerprint[:12]}, max_eval_n="
                f"{old.max_eval_n} and eval_seed={old.eval_seed}. Other scores would not compare "
                "with its own, so they need a new board."
            )
    pins = list((state.board.pins | pinned.pins).values())
    board = Board.parse({**dict(state.board), **said, "benchmarks": pins}, "The board")
    files = pinned.files | ({BOARD: board.to_bytes()} if board != state.board else {})
    if board.key != state.board.key:
        # In the same commit, since the scores name the pins that they are for.
        rankings = pinned.rankings | state.ledger.benchmarks
        ledger = Ledger(board=board.key, entries=state.ledger.entries, benchmarks=rankings)
        files[SCORES] = ledger.to_bytes()
    if files:
        place.commit(files, message, parent=state.tree.revision)


def _check_empty(place: Place, names: list[str], *ours: str) -> None:
    if found := sorted(name for name in names if name not in ours and not name.startswith(".")):
        raise ConfigError(f"{place.name} already holds {found[0]}. A board needs an empty place.")


def _check_fit(pin: Pin, place: Place, earlier: dict[str, Pin]) -> None:
    if pin.id.lower() in map(str.lower, earlier):
        raise ConfigError(f"{pin.id} is given twice. A board holds one version of a benchmark.")
    if not (place.folder or pin.repo_id):
        raise ConfigError(
            f"{pin.id} is a local build or a shipped bundle, and {place.name} pins commits on the "
            "Hub. Publish it with `tdahub push` or push_to_hub and give its repo, or start the "
            "path of a folder board with ./"
        )
    if pin.max_bytes > MAX_FILE_BYTES:
        raise ConfigError(
            f"Attributions of shape {pin.shape} for {pin.id} could take {pin.max_bytes:,} bytes, "
            f"over the limit of {MAX_FILE_BYTES >> 30} GiB. Lower max_eval_n."
        )
