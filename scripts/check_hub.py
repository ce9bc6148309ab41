"""Run the publishing flow against a real Hub: huggingface.co, or HF_ENDPOINT if that is set.

It needs a write token (`hf auth login` or HF_TOKEN). It makes four private repos with random names
in NAMESPACE, uploads under a megabyte, and deletes them at the end.
"""

import argparse
import os
import sys
import tempfile
import uuid
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any
from unittest.mock import patch

import pyarrow as pa
import pyarrow.parquet as pq
from huggingface_hub import constants
from sklearn.datasets import load_digits

from tdahub import Benchmark
from tdahub.errors import HubError, TdahubError
from tdahub.explainers import GradDot
from tdahub.hub.repo import Repo, holds_all
from tdahub.hub.resources import check_license, published_benchmarks
from tdahub.hub.transport import Conflict, call
from tdahub.leaderboard.hub import HubPlace
from tdahub.leaderboard.page import push


def card(folder: Path, epochs: int) -> dict[str, Any]:
    return {
        "id": "hub_check",
        "license": "cc-by-4.0",
        "task": "class_detection",
        "model": {"name": "linear", "args": {"in_features": 64, "num_outputs": 10}},
        "training": {"optimizer": "adam", "lr": 0.05, "epochs": epochs},
        "train_dataset": {"source": "builtin:digits", "split": "train", "limit": 300},
        "eval_dataset": {"source": "builtin:digits", "split": "test", "limit": 100},
        "bench_save_dir": folder / str(epochs),
    }


def raises(kind: type[Exception], action: Callable[[], object]) -> bool:
    try:
        action()
    except kind:
        return True
    return False


def publishing(repo: Repo, explanations: Repo, folder: Path) -> Iterator[tuple[str, bool]]:
    yield "an unknown licence is refused", raises(HubError, lambda: check_license("cc-by"))
    first = Benchmark.train_and_push_to_hub(card(folder, 3), repo_id=repo.id, private=True)
    score = first.evaluate(GradDot)["score"]
    yield "a push is one commit, tagged v1", (len(repo.history()), repo.tags()) == (2, ["v1"])
    loaded = Benchmark.load_pretrained(repo.id, folder / "empty")
    yield "a cold load has the same fingerprint", loaded.fingerprint == first.fingerprint
    yield "and gives the same score", loaded.evaluate(GradDot)["score"] == score
    yield "the same content changes nothing", first.push_to_hub(repo.id) == first.commit

    second = Benchmark.train(card(folder, 4))
    yield "v1 cannot be moved", raises(HubError, lambda: second.push_to_hub(repo.id, version="v1"))
    commit = second.push_to_hub(repo.id)
    checkpoints = [name for name in repo.files(commit) if name.startswith("checkpoints/")]
    yield "v2 removes the files of v1", len(checkpoints) == len(second.checkpoints)
    yield "the latest is v2", Benchmark.load_pretrained(repo.id).commit == commit
    yield "@v1 is still v1", Benchmark.load_pretrained(f"{repo.id}@v1").commit == first.commit
    offline = Benchmark.load_pretrained(f"{repo.id}@v1", offline=True)
    yield "@v1 loads offline", offline.fingerprint == first.fingerprint
    stale = raises(Conflict, lambda: repo.commit({"x": b"x"}, "Stale", parent=str(first.commit)))
    yield "a stale parent is refused", stale

    Benchmark.explain_and_push_to_hub(first, GradDot, repo_id=explanations.id, private=True)
    published = loaded.evaluate(GradDot, explanations_repo=explanations.id)
    yield "published explanations give the same score", published["score"] == score
    listed = published_benchmarks(repo.id.partition("/")[0])
    yield "the search finds the repo (the Hub's index can lag)", listed.get(repo.id) is True


def pull_requests(repo: Repo) -> Iterator[tuple[str, bool]]:
    head, files = repo.resolve(), {"entries/a/a.safetensors": b"\0" * 8, "entries/a/a.json": b"{}"}
    board = HubPlace(repo.id, None)
    pull = board.propose(files, "A check", "Of pull requests")
    call(
        "open a pull request",
        lambda: repo.api.create_pull_request(repo.id, "A draft", repo_type="dataset"),
    )
    listed = [(each.number, each.author) for each in board.pulls()]
    yield "a pull request is listed, and a draft is not", listed == [(pull.number, repo.user())]
    commit = board.revision_of(pull)
    yield "it holds its files", holds_all(repo.files(commit), files)
    yield "it changes only those", set(board.proposal(pull, commit).changed) == set(files)
    board.close(pull, "Checked")
    yield "it closes, and main stays", (board.pulls(), repo.resolve()) == ([], head)


def page(space: Repo) -> Iterator[tuple[str, bool]]:
    html = "<!doctype html><title>A check</title>"
    push(html, "A check", space.id, True, None)
    yield (
        "a Space takes a page",
        holds_all(space.files(space.resolve()), {"index.html": html.encode()}),
    )
    info = call(f"read {space.id}", lambda: space.api.space_info(space.id))
    yield "it is static and private", (info.sdk, info.private) == ("static", True)


def data_set(repo: Repo, folder: Path) -> Iterator[tuple[str, bool]]:
    repo.prepare(private=True)
    digits, files = load_digits(), {}
    for split, rows in (("train", slice(300)), ("test", slice(300, 400))):
        table = pa.table(
            {"pixels": (digits.data[rows] / 16).tolist(), "label": digits.target[rows]}
        )
        files[f"data/{split}.parquet"] = folder / f"{split}.parquet"
        pq.write_table(table, folder / f"{split}.parquet")
    commit = repo.commit(files, "Add digits", parent=repo.resolve())
    source = {"source": repo.id, "input": "pixels", "label": "label"}
    data = {
        "train_dataset": source | {"split": "train"},
        "eval_dataset": source | {"split": "test"},
    }
    bench = Benchmark.train(card(folder, 5) | data)
    yield "a card trains on a Hub data set", len(bench.train_dataset) == 300
    yield "and pins its commit", commit in (bench.path / "README.md").read_text("utf-8")


def delete(repo: Repo) -> None:
    try:
        call(
            f"delete {repo.id}",
            lambda: repo.api.delete_repo(repo.id, repo_type=repo.kind, missing_ok=True),
        )
    except HubError as error:
        print(error, file=sys.stderr)


def main(words: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("namespace", help="a Hub user or organization that you may write to")
    parser.add_argument("--keep", action="store_true", help="leave the repos, to look at them")
    args = parser.parse_args(words)
    name, passed = f"{args.namespace}/tdahub-check-{uuid.uuid4().hex[:8]}", True
    repo, explanations = Repo(name), Repo(f"{name}-explanations")
    data, space = Repo(f"{name}-data"), Repo(f"{name}-page", kind="space")
    repo.user()
    print(f"Checking {constants.ENDPOINT} with {repo.id}")
    try:
        with (
            tempfile.TemporaryDirectory() as folder,
            patch.dict(os.environ, TDAHUB_HOME=folder, TDAHUB_DATA_MIRROR=""),
        ):
            for claim, holds in chain(
                publishing(repo, explanations, Path(folder)),
                pull_requests(repo),
                page(space),
                data_set(data, Path(folder)),
            ):
                print("ok    " if holds else "FAILED", claim, flush=True)
                passed &= holds
    finally:
        for each in () if args.keep else (repo, explanations, data, space):
            delete(each)
    return 0 if passed else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except TdahubError as error:
        sys.exit(f"Error: {error}")
