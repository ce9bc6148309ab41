"""Truth that a card names by its address and hash."""

import shutil
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest

from tdahub import Benchmark
from tdahub.benchmarks.core.registry import task_for
from tdahub.config import settings
from tdahub.config.builtin import builtin_cards
from tdahub.config.card import Card, load_card
from tdahub.errors import ConfigError
from tdahub.store import published
from tdahub.store.manifest import hash_file
from tdahub.store.tensors import load_tensors

RNG = np.random.default_rng(0)
ARRAYS = {"masks": RNG.random((8, 60)) < 0.5, "outcomes": RNG.normal(size=(8, 20))}


@pytest.fixture
def site(tmp_path):
    (folder := tmp_path / "site").mkdir()
    for key, array in ARRAYS.items():
        np.save(folder / key, array)
    return folder


@pytest.fixture
def card(site, make_card, monkeypatch, tmp_path):
    monkeypatch.setenv("TDAHUB_HOME", str(tmp_path / "home"))
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=site))
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    truth = {
        path.stem: {
            "url": f"http://127.0.0.1:{server.server_port}/{path.name}?token=secret",
            "sha256": hash_file(path).upper(),
        }
        for path in site.iterdir()
    }
    made = make_card(task="linear_datamodeling", task_args={"truth": truth | {"credit": "Bae"}})
    made["train_dataset"] = made["train_dataset"] | {"limit": 60}
    made["eval_dataset"] = made["eval_dataset"] | {"limit": 20}
    yield made
    server.shutdown()
    server.server_close()


def read(card, rows=60, queries=20):
    return task_for(load_card(card)).args.truth.read(rows, queries)


def test_files_are_fetched_once_and_the_bundle_keeps_their_values_but_no_address(card, site):
    bench = Benchmark.train(card)
    stored = load_tensors(bench.path / "subsets.safetensors")
    assert (stored["outcomes"][0].numpy() == ARRAYS["outcomes"]).all()
    assert not any(b"secret" in path.read_bytes() for path in bench.path.rglob("*.*"))
    shutil.rmtree(site)
    assert Benchmark.train(card).fingerprint == bench.fingerprint


def test_the_mirror_is_searched_by_hash(card, site, monkeypatch, tmp_path):
    shutil.move(site, mirrored := tmp_path / "mirror" / "published" / "any")
    (mirrored / "masks.npy").rename(mirrored / "other.npy")
    monkeypatch.setenv("TDAHUB_DATA_MIRROR", str(tmp_path / "mirror"))
    assert (read(card)["masks"].numpy() == ARRAYS["masks"]).all()


def test_a_changed_missing_or_huge_file_is_refused_and_not_kept(card, site, monkeypatch):
    np.save(site / "masks", ~ARRAYS["masks"])
    with pytest.raises(ConfigError, match=r"masks\.npy.* its sha256 is \w{64}, and the card has"):
        read(card)
    monkeypatch.setattr(published, "MAX_BYTES", 100)
    with pytest.raises(ConfigError, match="over the limit of 100 bytes"):
        read(card)
    (site / "masks.npy").unlink()
    with pytest.raises(ConfigError, match=r"404 .* You can save the file as .*\.npy yourself"):
        read(card)
    assert not list((settings.home() / "published").iterdir())


def test_a_stored_card_cannot_make_its_reader_fetch_anything(card):
    with pytest.raises(ConfigError, match="task_args.truth.masks names"):
        Card.parse(card, "the card")


@pytest.mark.parametrize(
    ("name", "rows", "queries"), [("bert_rte_lds", 2432, 277), ("gpt2_wikitext_lds", 4656, 481)]
)
def test_kronfluences_truth_takes_its_own_count_of_rows_and_no_other(mirror, name, rows, queries):
    assert read(builtin_cards()[name], rows, queries)["outcomes"].shape == (1, 100, queries)
    with pytest.raises(ConfigError, match=f"must be masks .M, {rows - 1}."):
        read(builtin_cards()[name], rows - 1, queries)
