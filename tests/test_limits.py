"""Each limit of docs/reference/limits.md that guards a stored or downloaded file."""

import json
import re
import shutil
import zipfile
from collections import namedtuple
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from huggingface_hub import HfApi

from tdahub import Benchmark, BenchmarkResult, Comparison
from tdahub.config.dataset import DatasetSpec
from tdahub.config.documents import parse_json, parse_yaml, read_json, read_yaml
from tdahub.data.sources import read_source
from tdahub.data.stored import read_table
from tdahub.errors import CacheError, ConfigError, DataError, HubError, IntegrityError, MetricError
from tdahub.explainers import GradDot
from tdahub.hub.resources import download_model
from tdahub.leaderboard import Leaderboard
from tdahub.store import disk
from tdahub.store.manifest import Manifest, list_files, read_manifest, write_manifest
from tests.fixtures.runs import QUERIES
from tests.hub.faults import hub  # noqa: F401

V1 = Path(__file__).parent / "fixtures" / "v1"
DEEP = "[" * 40 + "]" * 40


@pytest.fixture
def bundle(tmp_path):
    return shutil.copytree(V1 / "bundles" / "classes", tmp_path / "classes")


def relist(bundle):
    write_manifest(bundle, Manifest(read_manifest(bundle).fingerprint, list_files(bundle)))


def grow(path, size):
    with open(path, "ab") as file:
        file.truncate(size)


def aliases(level):
    """Nine levels, each of which names the one before nine times."""
    lines = (f"a{i}: &a{i} {level(', '.join([f'*a{i - 1}'] * 9))}" for i in range(1, 10))
    return "\n".join(["a0: &a0 {x: 1}", *lines])


@pytest.mark.parametrize(
    "text",
    [
        aliases(lambda names: f"[{names}]"),
        aliases(lambda names: f"{{<<: [{names}]}}"),
        aliases(lambda names: f"[{names}]") + "\n? *a9\n: 1",
    ],
    ids=["lists", "merge keys", "as a key"],
)
def test_yaml_aliases_count_as_what_they_expand_to(text):
    with pytest.raises(ConfigError, match="limit of 20,000 values"):
        parse_yaml(text, "it")


def test_yaml_that_contains_itself_is_refused():
    with pytest.raises(ConfigError, match="nests deeper"):
        parse_yaml("a: &a {<<: *a}", "it")


def test_aliases_and_merge_keys_of_an_ordinary_card_work():
    card = parse_yaml("train: &d {source: x, split: train}\neval: {<<: *d, split: test}", "it")
    assert card["eval"] == {"source": "x", "split": "test"}


@pytest.mark.parametrize("read", [read_yaml, read_json])
def test_a_file_without_an_end_is_refused(read):
    with pytest.raises(ConfigError, match="larger than the limit"):
        read(Path("/dev/zero"))


def test_json_may_reach_each_limit_but_not_pass_it():
    assert parse_json(b"[" * 32 + b"1" + b"]" * 32, "it")
    for depth in (33, 100_000):
        with pytest.raises(ConfigError, match="limit of 32 levels"):
            parse_json(b"[" * depth + b"1" + b"]" * depth, "it")
    assert len(parse_json(json.dumps([0] * 2**16).encode(), "it", max_bytes=2**20)) == 2**16
    with pytest.raises(ConfigError, match="limit of 65,536 values"):
        parse_json(json.dumps([0] * (2**16 + 1)).encode(), "it", max_bytes=2**20)
    assert parse_json(b"1".ljust(2**20), "it", max_bytes=2**20) == 1
    with pytest.raises(ConfigError, match="limit of 1 MiB"):
        parse_json(b"1".ljust(2**20 + 1), "it", max_bytes=2**20)


@pytest.mark.parametrize(
    ("name", "limit"),
    [("config.yaml", "128 KiB"), ("data.json", "16 MiB"), ("README.md", "16 MiB")],
)
def test_a_document_of_a_bundle_is_refused_by_its_listed_size(bundle, name, limit):
    manifest = json.loads((bundle / "manifest.json").read_text())
    manifest["files"][name]["size"] = 2**24 + 1
    (bundle / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(IntegrityError, match=f"{name} of .* limit of {limit}"):
        Benchmark.load_pretrained(bundle)


def test_a_large_manifest_is_refused(bundle):
    grow(bundle / "manifest.json", 2**22 + 1)
    with pytest.raises(IntegrityError, match="limit of 4 MiB"):
        Benchmark.load_pretrained(bundle)


@pytest.mark.parametrize("name", ["data.json", "manifest.json"])
def test_deep_json_in_a_bundle_is_refused(bundle, name):
    (bundle / name).write_text(DEEP)
    if name != "manifest.json":
        relist(bundle)
    with pytest.raises(IntegrityError, match="limit of 32 levels"):
        Benchmark.load_pretrained(bundle)


@pytest.mark.parametrize("cls", [BenchmarkResult, Comparison])
def test_a_deep_or_large_result_is_refused(cls, tmp_path):
    (path := tmp_path / "result.json").write_text(DEEP)
    with pytest.raises(IntegrityError, match="limit of 32 levels"):
        cls.from_json(path)
    grow(path, 2**28 + 1)
    with pytest.raises(IntegrityError, match="limit of 256 MiB"):
        cls.from_json(path)


def test_a_deep_submission_is_refused_by_review(tmp_path):
    board = shutil.copytree(V1 / "board", tmp_path / "board")
    (board / "inbox/2/entries/pending/entry.json").write_text(DEEP)
    (verdict,) = Leaderboard(board).review(V1 / "bundles")
    assert (verdict.status, "limit of 32 levels" in verdict.reason) == ("refused", True)


@pytest.mark.filterwarnings("ignore:The entry .* has format 1")
def test_a_cached_block_larger_than_its_shape_is_not_read(bundle, tmp_path, monkeypatch):
    cache = shutil.copytree(V1 / "explanations", tmp_path / "cache")
    grow(next(cache.glob("grouped-*/*.safetensors")), 2**30)
    monkeypatch.setattr("tdahub.store.explanations.load_tensors", pytest.fail)
    with pytest.raises(CacheError, match="damaged"):
        Benchmark.load_pretrained(bundle).evaluate(
            GradDot, max_eval_n=QUERIES, cache_dir=cache, use_cached_expl=True
        )


def little_room(monkeypatch):
    usage = namedtuple("usage", "free")(5000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    return "which has 5,000 free"


def low_limit(monkeypatch):
    monkeypatch.setattr(disk, "MAX_BYTES", 5000)
    return "over the limit"


@pytest.mark.parametrize("tighten", [little_room, low_limit])
def test_too_large_a_download_stops_at_the_manifest(hub, bundle, monkeypatch, tighten):  # noqa: F811
    Benchmark.load_pretrained(bundle).push_to_hub("alice/classes", token="alice")
    hub.requests.clear()
    with pytest.raises(HubError, match=tighten(monkeypatch)):
        Benchmark.load_pretrained("alice/classes")
    assert {Path(line).name for line in hub.requests if "/resolve/" in line} == {"manifest.json"}


@pytest.mark.parametrize("tighten", [little_room, low_limit])
def test_too_large_an_npz_is_not_unpacked(bundle, tmp_path, monkeypatch, tighten):
    path = tmp_path / "zeros.npz"
    np.savez_compressed(path, attributions=np.zeros((500, 60)), query_ids=np.arange(500))
    bench = Benchmark.load_pretrained(bundle)
    monkeypatch.setattr(zipfile.ZipFile, "extract", pytest.fail)
    with pytest.raises(MetricError, match=tighten(monkeypatch)):
        bench.score(path)


@pytest.mark.parametrize(
    ("layout", "options", "message"),
    [
        ({"dtype": "float32", "shape": [2**20, 2**20]}, {}, "over the limit of .* 32 GiB"),
        ({"dtype": "float32", "shape": [2**20]}, {}, "not as tdahub writes"),
        ({"texts": 1}, {"use_dictionary": True}, "not as tdahub writes"),
    ],
)
def test_parquet_is_refused_by_its_footer(tmp_path, layout, options, message):
    columns = {"text_0": ["a"] * 3, "label": [0] * 3}
    rows = pa.table(columns, metadata={"tdahub": json.dumps(layout)})
    pq.write_table(rows, tmp_path / "rows.parquet", **{"use_dictionary": False} | options)
    with pytest.raises(IntegrityError, match=message):
        read_table(tmp_path / "rows.parquet")


def test_too_large_a_data_set_or_pretrained_model_is_not_downloaded(hub, monkeypatch, tmp_path):  # noqa: F811
    api = HfApi(token="alice")
    pq.write_table(pa.table({"x": np.arange(2000.0), "label": [0, 1] * 1000}), tmp_path / "big")
    for kind, name in {"dataset": "train.parquet", "model": "model.safetensors"}.items():
        api.create_repo("alice/big", repo_type=kind)
        api.upload_file(
            path_or_fileobj=tmp_path / "big", path_in_repo=name, repo_id="alice/big", repo_type=kind
        )
    monkeypatch.delenv("TDAHUB_DATA_MIRROR", raising=False)
    spec = DatasetSpec(source="alice/big", split="train")
    with monkeypatch.context() as patch:
        with pytest.raises(DataError, match=low_limit(patch)):
            read_source(spec)
        with pytest.raises(HubError, match="over the limit"):
            download_model("alice/big", None)
    assert not [line for line in hub.requests if re.match(r"GET .*\.(parquet|safetensors)", line)]
    assert len(read_source(spec)[0]) == 2000
    assert (download_model("alice/big", None) / "model.safetensors").is_file()
