import io
import json

import datasets
import huggingface_hub as hf
import pytest

from tdahub import Benchmark
from tdahub.errors import ConfigError, HubError, IntegrityError
from tdahub.hub import transport
from tdahub.hub.repo import Repo
from tdahub.hub.resources import resolve_revision
from tests.hub import faults
from tests.hub.faults import inject

REPO = "alice/digits_class_detection"
TRUTH = "truth.safetensors"
load = Benchmark.load_pretrained


@pytest.fixture
def bench(digits):
    return digits("class_detection")


@pytest.fixture
def commit(bench, hub):
    commit = bench.push_to_hub(REPO, token="alice")
    hub.requests.clear()
    return commit


def edit(add, delete=()):
    repo = Repo(REPO, "alice")
    repo.commit(add, "Edit", parent=repo.resolve(), delete=delete)


def test_a_warm_load_of_a_pinned_commit_makes_no_request(hub, commit):
    load(REPO)
    hub.requests.clear()
    assert load(f"{REPO}@{commit}").commit == load(REPO, revision=commit).commit == commit
    assert hub.requests == []
    load(REPO)
    assert len(hub.requests) == 1


@pytest.mark.parametrize("switch", ["argument", "HF_HUB_OFFLINE"])
def test_offline_gives_what_was_loaded_before_and_makes_no_request(
    hub, commit, monkeypatch, switch
):
    load(f"{REPO}@v1")
    load(REPO)
    hub.requests.clear()
    with monkeypatch.context() as patch:
        patch.setattr(hf.constants, "HF_HUB_OFFLINE", switch != "argument")
        for name in (REPO, f"{REPO}@v1", f"{REPO}@{commit}"):
            assert load(name, offline=switch == "argument").commit == commit
        for name in ("alice/other", f"{REPO}@v2", f"{REPO}@{'0' * 40}"):
            with pytest.raises(HubError, match="not in the download cache"):
                load(name, offline=switch == "argument")
    assert hub.requests == []


def test_a_name_loaded_from_one_hub_does_not_stand_for_another_s(
    commit, tmp_path, monkeypatch, capfd
):
    load(REPO)
    load(REPO, tmp_path / "chosen")
    monkeypatch.setattr(
        hf.constants, "ENDPOINT", hf.constants.ENDPOINT.replace("127.0.0.1", "localhost")
    )
    with pytest.raises(HubError, match="not in the download cache"):
        load(REPO, offline=True)
    assert load(REPO, tmp_path / "chosen", offline=True).commit == commit
    assert "loaded from 127.0.0.1, not localhost" in capfd.readouterr().err


def test_a_built_in_name_means_the_namespace_s_repo_and_nothing_else(commit, monkeypatch):
    monkeypatch.setenv("TDAHUB_NAMESPACE", "alice")
    assert load("digits_class_detection").commit == commit
    assert load("digits_class_detection@v1").repo_id == REPO
    with pytest.raises(HubError, match="alice/digits_mixed_datasets.*does not exist"):
        load("digits_mixed_datasets")


@pytest.mark.parametrize(
    "fault", [*faults.PASSING_FAULTS, faults.flip_a_byte, faults.truncate, faults.cut_off]
)
def test_a_passing_fault_in_a_download_is_overcome(hub, bench, commit, fault):
    steps = [f"GET .*{TRUTH}", "GET .*config.yaml"]
    steps += ["HEAD", "/tree/", "/revision/"] if fault in faults.PASSING_FAULTS else []
    met = [inject(hub, step, fault) for step in steps]
    assert load(f"{REPO}@v1").fingerprint == bench.fingerprint
    assert all(met)


@pytest.mark.parametrize(
    "fault", [faults.flip_a_byte, faults.truncate, faults.cut_off, faults.error_before]
)
def test_a_partial_snapshot_never_loads_and_is_completed_later(hub, commit, fault):
    inject(hub, f"GET .*{TRUTH}", fault, times=1000)
    with pytest.raises(HubError, match=f"Cannot download {TRUTH}"):
        load(REPO)
    with pytest.raises(IntegrityError, match=f"{TRUTH} is missing"):
        load(REPO, revision=commit, offline=True)
    hub.respond = hub.answer
    hub.requests.clear()
    assert load(REPO).commit == commit
    assert [each.rpartition("/")[2] for each in hub.requests if "resolve" in each] == [TRUTH] * 2


@pytest.mark.parametrize("step", ["GET /api", "HEAD", "GET .*resolve"])
def test_a_silent_server_is_an_error_and_no_hang(hub, commit, monkeypatch, step):
    for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        monkeypatch.setattr(f"huggingface_hub.constants.{name}", 0.1)
    monkeypatch.setattr("huggingface_hub.file_download._ETAG_RETRY_TIMEOUT", 0.1, raising=False)
    monkeypatch.setattr(transport, "TIMEOUT", 0.3)
    monkeypatch.setattr(transport, "PAUSES", ())
    inject(hub, step, faults.silence, times=1000)
    with pytest.raises(HubError, match="did not answer"):
        load(REPO)


def test_an_unreachable_hub_falls_back_on_the_last_whole_copy(hub, commit, make_card, capfd):
    load(REPO)
    Benchmark.train(make_card()).push_to_hub(REPO, token="alice")
    inject(hub, f"GET .*{TRUTH}", faults.error_before, times=1000)
    with pytest.raises(HubError):
        load(REPO)
    inject(hub, "", faults.drop_before, times=1000)
    assert load(REPO).commit == commit
    assert "Using the copy downloaded earlier" in capfd.readouterr().err


@pytest.mark.parametrize("name", [TRUTH, "manifest.json"])
def test_a_copy_damaged_on_disk_is_refused_offline_and_mended_online(commit, name):
    path = load(REPO).path / name
    content = path.read_bytes()
    path.write_bytes(content[:60] + bytes([content[60] ^ 1]) + content[61:])
    with pytest.raises(IntegrityError):
        load(REPO, offline=True)
    load(REPO, revision=commit)
    assert path.read_bytes() == content


@pytest.mark.parametrize("ending", [b"", b"?", None], ids=["truncated", "flipped", "missing"])
def test_a_file_that_is_damaged_on_the_hub_is_refused(bench, commit, ending):
    if ending is None:
        edit({}, [TRUTH])
    else:
        edit({TRUTH: (bench.path / TRUTH).read_bytes()[:-1] + ending})
    with pytest.raises(IntegrityError, match=f"damaged on the Hub: {TRUTH}"):
        load(REPO)
    assert load(f"{REPO}@v1").commit == commit


@pytest.mark.parametrize("path", ["../out", "data/../../out", "{tmp}/out", "..\\out", "C:/out"])
def test_a_manifest_path_that_leaves_the_bundle_is_refused(hub, bench, commit, tmp_path, path):
    manifest = json.loads((bench.path / "manifest.json").read_text())
    manifest["files"][path.format(tmp=tmp_path)] = manifest["files"][TRUTH]
    edit({"manifest.json": json.dumps(manifest).encode()})
    with pytest.raises(IntegrityError, match="not a path inside the bundle"):
        load(REPO)
    assert not list(tmp_path.rglob("out"))


def test_missing_private_and_foreign_repos_are_clear_errors(bench, commit):
    bench.push_to_hub("alice/private", token="alice", private=True)
    Repo("alice/empty", "alice").prepare()
    for name, token, message in [
        ("alice/missing", None, "does not exist"),
        ("alice/private", None, "private.*hf auth login"),
        ("alice/private", "bob", "private"),
        ("alice/empty", None, "not a tdahub benchmark"),
        (f"{REPO}@v2", None, "no such version"),
        (f"{REPO}@{'0' * 40}", None, "no such version"),
        ("alice/two words", None, "not the name of a Hub repo"),
    ]:
        with pytest.raises(HubError, match=message):
            load(name, token=token)
    assert load("alice/private", token="alice:read").fingerprint == bench.fingerprint


def test_two_versions_or_an_empty_one_are_refused(hub):
    with pytest.raises(ConfigError, match="two versions"):
        load(f"{REPO}@v1", revision="v2")
    with pytest.raises(ConfigError, match="no version"):
        load(f"{REPO}@")


def test_a_server_that_is_not_a_hub_is_a_clear_error(hub, commit):
    inject(hub, "", lambda _: faults.Response(200, b"<html>Log in to the Wi-Fi"), times=1000)
    with pytest.raises(HubError, match="HF_ENDPOINT"):
        load(REPO)


def test_a_tag_that_its_owner_moved_is_reported(commit, make_card, capfd):
    load(f"{REPO}@v1")
    newer = Benchmark.train(make_card()).push_to_hub(REPO, token="alice")
    hf.delete_tag(REPO, tag="v1", repo_type="dataset", token="alice")
    Repo(REPO, "alice").tag("v1", newer)
    assert load(f"{REPO}@v1").commit == newer
    assert f"has moved since it was last loaded, from commit {commit}" in capfd.readouterr().err


def test_hub_data_is_pinned_by_commit_and_checked_by_content(hub, make_card, tmp_path, monkeypatch):
    def upload(shift):
        rows = {"x": [[row % 2 + shift, 1.0] for row in range(80)], "label": [0, 1] * 40}
        datasets.Dataset.from_dict(rows).to_parquet(file := io.BytesIO())
        return data.commit({"train.parquet": file.getvalue()}, "Add rows", parent=data.resolve())

    monkeypatch.delenv("TDAHUB_DATA_MIRROR", raising=False)
    (data := Repo("alice/rows", "alice")).prepare()
    assert upload(0.0) == resolve_revision(data.id)
    source = {"source": data.id, "split": "train", "input": "x"}
    bench = Benchmark.train_and_push_to_hub(
        make_card(
            model={"name": "linear", "args": {"in_features": 2, "num_outputs": 2}},
            train_dataset=source | {"limit": 40},
            eval_dataset=source | {"offset": 40},
        ),
        repo_id=REPO,
        token="alice",
    )
    original, changed = data.resolve(), upload(5.0)
    monkeypatch.setenv("TDAHUB_HOME", str(tmp_path / "second"))
    assert load(REPO).train_dataset[1][0].tolist() == [1.0, 1.0]
    hub.requests.clear()
    assert load(REPO, revision=bench.commit).fingerprint == bench.fingerprint
    assert hub.requests == []

    stored = hub.hub.repos["dataset", data.id].commits
    stored[original].files = stored[changed].files
    monkeypatch.setenv("TDAHUB_HOME", str(tmp_path / "third"))
    with monkeypatch.context() as patch:
        patch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "third/datasets")
        patch.setattr(hf.constants, "HF_HUB_CACHE", str(tmp_path / "third/hub"))
        hf.HfFileSystem.clear_instance_cache()
        with pytest.raises(IntegrityError, match="content hash"):
            load(REPO)
