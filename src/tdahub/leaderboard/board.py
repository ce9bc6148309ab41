"""The public front of a leaderboard. Showing one imports no torch; the other methods do."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from tdahub.config.builtin import expand_suites
from tdahub.errors import ConfigError
from tdahub.leaderboard import page
from tdahub.leaderboard.folder import FolderPlace
from tdahub.leaderboard.hub import HubPlace
from tdahub.leaderboard.place import PathLike, Place, names_a_repo, read_state
from tdahub.leaderboard.views import board_document
from tdahub.store.disk import write_text

if TYPE_CHECKING:
    import torch

    from tdahub.benchmarks.benchmark import Benchmark
    from tdahub.benchmarks.core.rows import Queries
    from tdahub.leaderboard.review import Decision
    from tdahub.leaderboard.submission import Receipt


class Leaderboard:
    """A board in a Hub dataset repo (``org/name``) or in a folder (any other path)."""

    def __init__(self, board: PathLike, *, token: str | None = None) -> None:
        self._token = token
        self._place: Place = (
            HubPlace(str(board), token) if names_a_repo(board) else FolderPlace(Path(board))
        )

    def __repr__(self) -> str:
        return f"Leaderboard({self._place.name!r})"

    @classmethod
    def init(
        cls,
        board: PathLike,
        benchmarks: "Sequence[Benchmark | PathLike]",
        *,
        title: str | None = None,
        location: str | None = None,
        install: str | None = None,
        max_eval_n: int | None = 1000,
        eval_seed: int = 42,
        private: bool | None = None,
        token: str | None = None,
    ) -> Self:
        """Make a board that pins `benchmarks` and their queries, or open the one that does.

        The page tells visitors to ``pip install`` `install`, and to submit to `location`, such as
        a folder's path on a shared disk. Calling this again changes these and the `title`.
        """
        from tdahub.benchmarks.core.rows import Draw
        from tdahub.leaderboard.pins import create

        made = cls(board, token=token)
        given = {"title": title, "location": location, "install": install}
        said = {key: os.fspath(value) for key, value in given.items() if value}
        with file_errors():
            create(
                made._place, _with_suites(benchmarks), said=said,
                draw=Draw(max_eval_n, eval_seed), private=private, token=token,
            )  # fmt: skip
        return made

    def benchmark(
        self,
        bench_id: str,
        *,
        device: "str | torch.device" = "cpu",
        model: Any = None,
        evaluator: Any = None,
        objective: Any = None,
    ) -> "tuple[Benchmark, Queries]":
        """Return the pinned version of a benchmark, and the queries that an entry answers."""
        from tdahub.benchmarks.benchmark import front_of
        from tdahub.benchmarks.core.user_objects import UserObjects
        from tdahub.leaderboard.pins import find_pin, load_pinned

        with file_errors():
            pin = find_pin(read_state(self._place).board, bench_id, self._token)
            user = UserObjects.to_load(model, evaluator=evaluator, objective=objective)
            loaded, queries = load_pinned(self._place, pin, self._token, device, user)
        return front_of(loaded), queries

    def export(self, out: PathLike) -> list[Path]:
        """Write each benchmark's queries, training rows and weights to ``<out>/<id>``."""
        from tdahub.leaderboard.export import export
        from tdahub.leaderboard.pins import load_pinned

        with file_errors():
            return [
                export(pin, *load_pinned(self._place, pin, self._token), Path(out))
                for pin in read_state(self._place).board.benchmarks
            ]

    def submit(
        self,
        name: str,
        explainer_cls: type | None = None,
        expl_kwargs: Mapping[str, Any] | None = None,
        *,
        attributions: Mapping[Any, Any] | None = None,
        benchmarks: Sequence[PathLike] | None = None,
        method: str | None = None,
        hyperparameters: Mapping[str, Any] | None = None,
        code_url: str | None = None,
        versions: Mapping[str, str] | None = None,
        hardware: str | None = None,
        seconds: float | Mapping[Any, float] | None = None,
        models_trained: int | None = None,
        batch_size: int | None = None,
        seed: int = 0,
        device: "str | torch.device" = "cpu",
        model: Any = None,
        evaluator: Any = None,
        objective: Any = None,
        workers: int | None = None,
        ray: str | None = None,
    ) -> "Receipt":
        """Check an entry and open a pull request. Your own entry of that name will be replaced.

        Parameters
        ----------
        explainer_cls, expl_kwargs, benchmarks, batch_size, seed, device
            An explainer to run, by default on all the benchmarks that it applies to.
        model, evaluator, objective
            As in `Benchmark.load_pretrained`, for those of the benchmarks that need them.
        workers, ray
            Who retrains, as in `Benchmark.load_pretrained`.
        attributions
            Or else, for each benchmark id, a file or a pair ``(attributions, query_ids)``.
        method, hyperparameters, code_url, versions, hardware, seconds, models_trained
            Shown as self-reported. With an explainer, most are measured if left out.
            `seconds` is for each benchmark: one number, or a mapping by id.
        """
        from tdahub.benchmarks.core.method import Method
        from tdahub.benchmarks.core.user_objects import UserObjects
        from tdahub.leaderboard.submission import Contribution, submit
        from tdahub.training.workers import Workers

        if (explainer_cls is None) == (not attributions):
            raise ConfigError("Submit either an explainer (-e) or attributions (--attributions).")
        if attributions and (expl_kwargs or benchmarks or not isinstance(attributions, Mapping)):
            raise ConfigError(
                "attributions map benchmark ids to matrices, and go with neither an explainer's "
                "arguments nor a list of benchmarks. Describe them with hyperparameters."
            )
        run = None if explainer_cls is None else Method(explainer_cls, expl_kwargs, batch_size)
        said = {
            "name": name, "method": method, "hyperparameters": hyperparameters,
            "code_url": code_url, "versions": versions, "hardware": hardware,
            "models_trained": models_trained,
        }  # fmt: skip
        user = UserObjects.to_load(model, evaluator=evaluator, objective=objective)
        team = Workers(workers, ray)
        source = Contribution(run, _with_suites(benchmarks), attributions, seed, device, user, team)
        with file_errors():
            return submit(self._place, source, said, seconds, self._token)

    def review(
        self,
        sealed: PathLike | Sequence[PathLike] | None = None,
        *,
        workers: int | None = None,
        ray: str | None = None,
    ) -> "list[Decision]":
        """Accept or refuse each open pull request, and recompute the scores.

        `sealed` names the folders or private repos that hold the sealed truth. For a local build
        it is by default looked for where the build put it. `workers` processes, or the cluster
        at `ray`, retrain for removal and selection.
        """
        from tdahub.leaderboard.review import review
        from tdahub.training.workers import Workers

        with file_errors():
            return review(self._place, _listed(sealed), self._token, Workers(workers, ray))

    def show(self, *, baselines: bool = False) -> dict[str, list[dict[str, Any]]]:
        """Return each benchmark's entries, best first, with ``name``, ``score`` and ``flagged``."""
        return {
            key: [row for row in table["rows"] if baselines or not row["baseline"]]
            for key, table in self.to_dict()["benchmarks"].items()
        }

    def to_dict(self) -> dict[str, Any]:
        """Return all that the page shows: ``suites``, ``benchmarks`` and ``entries``."""
        with file_errors():
            return board_document(read_state(self._place), self._place)

    def render(self, path: PathLike | None = None, *, space: str | None = None) -> Path:
        """Write the page, push it to the static Space `space` if given, and return its path.

        By default that is ``index.html`` in a folder board, and else ``leaderboard.html`` here.
        """
        folder = self._place.folder
        default = folder / "index.html" if folder else Path("leaderboard.html")
        target, document = Path(path).expanduser() if path else default, self.to_dict()
        with file_errors():
            beside = folder is not None and target.parent.resolve() == folder.resolve()
            write_text(target, page.render(document, beside_files=beside))
        if space:
            html = page.render(document)
            page.push(html, document["title"], space, self._place.is_private(), self._token)
        return target


def _listed(given: Any) -> list[Any]:
    if given is None:
        return []
    one = isinstance(given, str | os.PathLike) or not hasattr(given, "__iter__")
    return [given] if one else list(given)


def _with_suites(given: Any) -> list[Any]:
    return expand_suites(_listed(given))


@contextmanager
def file_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if not error.filename:
            raise
        raise ConfigError(
            f"Cannot use {error.filename2 or error.filename}: {error.strerror}. "
            "Check the path and its permissions."
        ) from error
