"""Boards for tests: in a folder or on the loopback Hub, with one sealed and one open benchmark."""

import hashlib
import json
import os
from dataclasses import dataclass
from functools import cache

import pytest
import torch
from safetensors.torch import save

from tdahub import Benchmark
from tdahub.leaderboard import Leaderboard
from tdahub.leaderboard import folder as folder_place
from tests.hub.faults import push_to

CARD = {
    "model": {"name": "linear", "args": {"in_features": 64, "num_outputs": 10}},
    "training": {"optimizer": "adam", "lr": 0.05, "epochs": 8, "num_checkpoints": 2},
    "train_dataset": {"source": "builtin:digits", "split": "train", "limit": 150},
    "eval_dataset": {"source": "builtin:digits", "split": "test", "limit": 60},
}
TASKS = {
    "lds": {
        "task": "linear_datamodeling",
        "task_args": {"subsets": 32, "seeds": 2, "sealed_subsets": 32},
    },
    "classes": {"task": "class_detection"},
}
QUERIES, ROWS = 40, 150


@cache
def built(name):
    """One of TASKS, built once for this process. It is shared: do not change it."""
    folder = os.path.join(os.environ["TDAHUB_HOME"], f"boards-{os.getpid()}")
    return Benchmark.train({**CARD, **TASKS[name], "id": name, "bench_save_dir": folder})


def noise(seed=0):
    return torch.randn(QUERIES, ROWS, generator=torch.Generator().manual_seed(seed))


def fitted(bench, queries):
    truth = bench.ground_truth(queries)
    return (torch.linalg.pinv(truth.masks.double()) @ truth.outcomes.double().mean(0)).T


@dataclass
class Site:
    """A board that alice keeps, as any user sees it."""

    location: str
    patch: pytest.MonkeyPatch

    def __post_init__(self):
        self.sealed = f"{built('lds').path}.sealed"
        self.ids = built("classes").queries(QUERIES).ids
        self.authors = {}

    def board(self, user="alice"):
        return Leaderboard(self.location, token=user)

    def place(self, user="alice"):
        return self.board(user)._place

    def review(self):
        return self.board().review(self.sealed)

    def rows(self, bench_id="classes"):
        return {row["name"]: row for row in self.board().show()[bench_id]}

    def files(self):
        tree = self.place().head()
        return {name: tree.sha256(name) for name in tree.sizes}

    def _as(self, user, act):
        """A test has one account on the machine, so the owners of folders are made up."""
        self.patch.setattr(folder_place, "_owner", lambda path: self.authors.get(path.name, user))
        number = act()
        self.authors[str(number)] = user
        return number

    def submit(self, name, *args, user="bob", **options):
        if not args:
            options.setdefault("attributions", {"classes": (noise(), self.ids)})
        return self._as(user, lambda: self.board(user).submit(name, *args, **options).pull)

    def propose(self, files, user="bob"):
        """Open a pull request without `submit` and its checks."""
        return self._as(user, lambda: self.place(user).propose(files, "By hand", "").number)

    def push(self, number, files, user="bob"):
        """Change an open pull request."""
        place = self.place(user)
        if place.folder:
            folder_place._write(place.folder / "inbox" / str(number), files)
        else:
            push_to(place, number, files)

    def edit(self, files, delete=()):
        """Change the board as its owner can, outside review."""
        self.place().commit(files, "By hand", parent=self.place().head().revision, delete=delete)

    def entry(self, name="mine", matrix=None, *, content=None, part=None, **fields):
        """The files of an entry for `classes`, written without the library."""
        tensors = {"attributions": noise() if matrix is None else matrix, "query_ids": self.ids}
        content = save(tensors) if content is None else content
        part = {
            "fingerprint": built("classes").fingerprint,
            "sha256": hashlib.sha256(content).hexdigest(),
            **(part or {}),
        }
        said = {"format_version": 1, "name": name, "attributions": {"classes": part}, **fields}
        return {
            f"entries/{name}/entry.json": json.dumps(said).encode(),
            f"entries/{name}/classes.safetensors": content,
        }
