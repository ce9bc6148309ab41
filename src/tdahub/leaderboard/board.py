"""The public front of a leaderboard. Showing one imports no torch; the other methods do."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from tdahub.config.builtin import expand_suites
from tdahub.errors import ConfigError
from tdahub.leaderboard import page
from tdahub.leaderboard.place import PathLike, open_place, read_state
from tdahub.leaderboard.views import board_document
from tdahub.store.disk import write_text

if TYPE_CHECKING:
    import torch

    from tdahub.benchmarks.benchmark import Benchmark
    from tdahub.benchmarks.core.rows import Queries
    from tdahub.leaderboard.review import Decision
    from tdahub.leaderboard.submission import Receipt


class Leaderboard:
    """A `board` in a Hub dataset repo (``org/name``) or in a folder (any other path).

    `token` is the Hub's, by default that of your login.
    """

    def __init__(self, board: PathLike, *, token: str | None = None) -> None:
        self._place = open_place(board, token)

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
        max_eval_n: int | Literal["stored"] | None = "stored",
        eval_seed: int | Literal["stored"] = "stored",
        private: bool | None = None,
        token: str | None = None,
    ) -> Self:
        """Make a board that pins `benchmarks` and their queries, or open the one that does.

        The page tells visitors to ``pip install`` `install`, and to submit to `location`, such as
        a folder's path on a shared disk. Calling this again changes these and the `title`.
        `max_eval_n` and `eval_seed` are as in `Benchmark.queries`, except that they default to
        those of a benchmark's stored results. `private` and `token` are as in
        `Benchmark.push_to_hub`.
        """
        from tdahub.leaderboard.creation import create

        made = cls(board, token=token)
        given = {"title": title, "location": location, "install": install}
        said = {key: os.fspath(value) for key, value in given.items() if value}
        create(made._place, _with_suites(benchmarks), said, _draw(max_eval_n, eval_seed), private)
        return made

    def add(
        self,
        benchmarks: "Sequence[Benchmark | PathLike]",
        *,
        max_eval_n: int | Literal["stored"] | None = "stored",
        eval_seed: int | Literal["stored"] = "stored",
    ) -> None:
        """Pin further `benchmarks`, with `max_eval_n` and `eval_seed` as in `init`.

        Every entry keeps its scores, and has none on the new benchmarks until it is sent again.
        """
        from tdahub.leaderboard.creation import add

        add(self._place, _with_suites(benchmarks), _draw(max_eval_n, eval_seed))

    def benchmark(
        self,
        bench_id: str,
        *,
        device: "str | torch.device" = "cpu",
        model: Any = None,
        evaluator: Any = None,
        objective: Any = None,
    ) -> "tuple[Benchmark, Queries]":
        """Return the pinned version of `bench_id`, and the queries that an entry answers.

        `device`, `model`, `evaluator` and `objective` are as in `Benchmark.load_pretrained`.
        """
        from tdahub.benchmarks.benchmark import front_of
        from tdahub.benchmarks.core.user_objects import UserObjects
        from tdahub.leaderboard.pins import find_pin, load_pinned

        pin = find_pin(read_state(self._place).board, bench_id, self._place.token)
        user = UserObjects.to_load(model, evaluator=evaluator, objective=objective)
        loaded, queries = load_pinned(self._place, pin, device, user)
        return front_of(loaded), queries

    def export(self, out: PathLike) -> list[Path]:
        """Write each benchmark's queries, training rows and weights to ``<out>/<id>``."""
        from tdahub.leaderboard.export import export
        from tdahub.leaderboard.pins import load_pinned

        pins = read_state(self._place).board.benchmarks
        return [export(pin, *load_pinned(self._place, pin), Path(out)) for pin in pins]

    def submit(
        self,
        name: str,
        explainer_cls: type | None = None,
        expl_kwargs: Mapping[str, Any] | None = None,
        *,
        attributions: Mapping[Any, Any] | None = None,
        negate: bool | None = None,
        benchmarks: Sequence[PathLike] | None = None,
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
        **description: Any,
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
        attributions, negate
            Or else, for each benchmark id, a file or a pair ``(attributions, query_ids)``. They
            are read as in `Benchmark.score`.
        seconds, models_trained, **description
            Shown as self-reported. With an explainer, most are measured if left out. The
            description's keys are method, hyperparameters, code_url, versions and hardware.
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
        if negate is not None and not attributions:
            raise ConfigError("negate is for attributions, and not for an explainer.")
        run = None if explainer_cls is None else Method(explainer_cls, expl_kwargs, batch_size)
        said = {"name": name, "models_trained": models_trained, **description}
        user = UserObjects.to_load(model, evaluator=evaluator, objective=objective)
        team, chosen = Workers(workers, ray), _with_suites(benchmarks)
        source = Contribution(run, chosen, attributions, seed, device, user, team, negate)
        return submit(self._place, source, said, seconds)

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

        return review(self._place, _listed(sealed), Workers(workers, ray))

    def show(self, *, baselines: bool = False) -> dict[str, list[dict[str, Any]]]:
        """Return each benchmark's entries, best first, with ``name``, ``score`` and ``flagged``.

        With `baselines`, the trivial scores and the benchmarks' stored results are among them.
        """
        return {
            key: [row for row in table["rows"] if baselines or row["sha256"]]
            for key, table in self.to_dict()["benchmarks"].items()
        }

    def to_dict(self) -> dict[str, Any]:
        """Return all that the page shows: ``overall``, ``benchmarks`` and ``entries``."""
        return board_document(read_state(self._place), self._place)

    def render(self, path: PathLike | None = None, *, space: str | None = None) -> Path:
        """Write the page, push it to the static Space `space` if given, and return its path.

        By default that is ``index.html`` in a folder board, and else ``leaderboard.html`` here.
        """
        folder = self._place.folder
        default = folder / "index.html" if folder else Path("leaderboard.html")
        target, document = Path(path).expanduser() if path else default, self.to_dict()
        beside = folder is not None and target.parent.resolve() == folder.resolve()
        write_text(target, page.render(document, beside_files=beside))
        if space:
            html, place = page.render(document), self._place
            page.push(html, document["title"], space, place.is_private(), place.token)
        return target


def _draw(max_eval_n: Any, eval_seed: Any) -> dict[str, Any]:
    given = {"max_eval_n": max_eval_n, "eval_seed": eval_seed}
    return {key: value for key, value in given.items() if value != "stored"}


def _listed(given: Any) -> list[Any]:
    if given is None:
        return []
    one = isinstance(given, str | os.PathLike) or not hasattr(given, "__iter__")
    return [given] if one else list(given)


def _with_suites(given: Any) -> list[Any]:
    return expand_suites(_listed(given))
