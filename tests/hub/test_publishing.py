import json
import os
import shlex
import shutil
import subprocess
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import huggingface_hub as hf
import pytest

from tdahub import Benchmark, cli
from tdahub.errors import ConfigError, HubError, IntegrityError
from tdahub.explainers import GradDot
from tdahub.hub import transport
from tdahub.hub.repo import Repo
from tdahub.hub.resources import published_benchmarks
from tdahub.testing.hub_server.state import Response
from tests.hub.faults import PASSING_FAULTS, error_before, inject, silence

REPO = "alice/bench"
STEPS = ["repos/create", "preupload", "PUT /lfs", "POST .*/commit/", "POST .*/tag/"]


@pytest.fixture
def first(digits):
    return digits("class_detection")


@pytest.fixture
def second(make_card):
    return Benchmark.train(make_card())


def versions(repo_id=REPO):
    """Return the fingerprint under each tag, having checked that no commit is without one."""
    repo = Repo(repo_id, "alice")
    assert {repo.resolve(tag) for tag in repo.tags()} == set(list(repo.history())[:-1])
    return {
        tag: Benchmark.load_pretrained(f"{repo_id}@{tag}", token="alice").fingerprint
        for tag in repo.tags()
    }


def test_a_fresh_process_gets_the_same_fingerprint_and_score(hub, make_card, tmp_path):
    bench = Benchmark.train_and_push_to_hub(make_card(repo_id=REPO), token="alice")
    code = (
        "from tdahub import Benchmark; from tdahub.explainers import GradDot\n"
        f"result = Benchmark.load_pretrained('{REPO}').evaluate(GradDot)\n"
        "print(result.fingerprint, result['score'], result.repo_id, result.commit)"
    )
    score = bench.evaluate(GradDot)["score"]
    shutil.rmtree(bench.path)
    empty = {name: str(tmp_path / "empty") for name in ("TDAHUB_HOME", "HF_HOME", "HF_HUB_CACHE")}
    output = subprocess.check_output(
        [sys.executable, "-c", code], env=os.environ | empty, text=True
    )
    assert output.split() == [bench.fingerprint, str(score), REPO, Repo(REPO).resolve("v1")]
    assert bench.commit == output.split()[-1]


def test_a_new_version_removes_old_files_and_leaves_the_old_version(hub, first, second):
    first.push_to_hub(REPO, token="alice")
    commit = second.push_to_hub(REPO, token="alice")
    assert versions() == {"v1": first.fingerprint, "v2": second.fingerprint}
    assert Benchmark.load_pretrained(REPO).commit == commit
    assert Benchmark.load_pretrained(REPO, revision="v1").fingerprint == first.fingerprint
    expected = {*second._loaded.bundle.manifest.files, "manifest.json", ".gitattributes"}
    assert set(Repo(REPO).files(commit)) == expected


def test_the_same_content_again_changes_nothing(hub, first, second, make_card):
    commit = second.push_to_hub(REPO, token="alice")
    rebuilt = Benchmark.train(make_card(), use_pid=True)
    downloaded = Benchmark.load_pretrained(REPO)
    for bench in (second, rebuilt, downloaded):
        assert bench.push_to_hub(REPO, token="alice") == commit
    first.push_to_hub(REPO, token="alice")
    assert second.push_to_hub(REPO, token="alice") == commit
    assert second.push_to_hub(REPO, token="alice", version="v1") == commit
    assert list(versions()) == ["v1", "v2"]
    second.push_to_hub(REPO, token="alice", version="v3")
    assert Benchmark.load_pretrained(REPO).fingerprint == second.fingerprint


def test_a_version_is_never_moved(hub, first, second):
    first.push_to_hub(REPO, token="alice", version="v9")
    with pytest.raises(HubError, match="never moved.*v10"):
        second.push_to_hub(REPO, token="alice", version="v9")
    assert versions() == {"v9": first.fingerprint}


@pytest.mark.parametrize("version", ["", "main", "v 1", "../v1", "v1..2", "abcdef12", 2, "v1\n"])
def test_a_bad_version_is_refused_before_any_request(hub, first, version):
    with pytest.raises(HubError, match="cannot name a version"):
        first.push_to_hub(REPO, token="alice", version=version)
    assert hub.requests == []


@pytest.mark.parametrize("fault", PASSING_FAULTS)
def test_a_passing_fault_at_every_step_still_gives_one_version(hub, first, fault):
    met = [inject(hub, step, fault) for step in STEPS]
    commit = first.push_to_hub(REPO, token="alice")
    assert all(met)
    assert versions() == {"v1": first.fingerprint}
    assert Repo(REPO).resolve("v1") == commit


@pytest.mark.parametrize("step", STEPS[1:])
def test_a_failed_push_keeps_the_bundle_and_names_the_command_that_finishes(
    hub, make_card, tmp_path, monkeypatch, step
):
    card = make_card(bench_save_dir=str(tmp_path / "it's a $folder"))
    inject(hub, step, error_before, times=1000)
    with pytest.raises(HubError, match="503") as caught:
        Benchmark.train_and_push_to_hub(
            card, repo_id=REPO, token="alice", version="v3", private=True
        )
    hub.respond = hub.answer
    assert Repo(REPO, "alice").tags() == []
    monkeypatch.setenv("HF_TOKEN", "alice")
    command = shlex.split(str(caught.value).partition("run: ")[2])
    cli.app(command[1:], standalone_mode=False)
    assert versions() == {"v3": Benchmark.from_config(card).fingerprint}


@pytest.mark.parametrize("step", ["whoami", *STEPS])
def test_a_server_that_stops_answering_is_an_error_and_no_hang(hub, first, monkeypatch, step):
    monkeypatch.setattr(transport, "TIMEOUT", 0.3)
    monkeypatch.setattr(transport, "PAUSES", ())
    inject(hub, step, silence, times=1000)
    with pytest.raises(HubError, match="did not answer"):
        first.push_to_hub(REPO, token="alice")


def test_a_rate_limit_is_waited_out_unless_it_is_too_long(hub, first, monkeypatch):
    waits = []
    monkeypatch.setattr(time, "sleep", waits.append)
    inject(hub, "preupload", lambda _: Response(429, headers={"Retry-After": "3600"}))
    with pytest.raises(HubError, match="429.*asks to wait 3600 s"):
        first.push_to_hub(REPO, token="alice")
    inject(hub, "/commit/", lambda _: Response(429, headers={"RateLimit": '"api";r=0;t=42'}))
    first.push_to_hub(REPO, token="alice")
    assert [wait for wait in waits if wait >= 1] == [42]


@pytest.mark.parametrize("same", [False, True])
def test_two_publishers_at_once_never_mix_or_overwrite(hub, first, second, same):
    both_ready = threading.Barrier(2, timeout=30)
    inject(hub, "POST .*/commit/", lambda answer: (both_ready.wait(), answer())[1], times=2)
    benches = {"alice": first, "bob": first if same else second}
    with ThreadPoolExecutor(2) as pool:
        jobs = {
            user: pool.submit(benches[user].push_to_hub, "lab/x", token=user) for user in benches
        }
    winners = [user for user in jobs if not jobs[user].exception()]
    assert len(winners) == (2 if same else 1)
    assert versions("lab/x") == {"v1": benches[winners[0]].fingerprint}
    for loser in benches.keys() - winners:
        assert "Someone else pushed" in str(jobs[loser].exception())
        benches[loser].push_to_hub("lab/x", token=loser)
        assert versions("lab/x")["v2"] == benches[loser].fingerprint


def test_a_publisher_between_another_s_commit_and_tag_comes_second(hub, first, second):
    inject(
        hub, "POST .*/tag/", lambda answer: (second.push_to_hub("lab/x", token="bob"), answer())[1]
    )
    first.push_to_hub("lab/x", token="alice")
    assert versions("lab/x") == {"v1": first.fingerprint, "v2": second.fingerprint}


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize(
    ("token", "message"),
    [
        (None, "no Hub token.*hf auth login"),
        ("hf_secret!", "not valid"),
        ("hf_secret\nmore", "Copy it again"),
        ("hf_secret", "write access"),
        ("alice:read", "write access"),
    ],
)
def test_the_right_to_write_is_checked_before_training(hub, make_card, token, message, exists):
    if exists:
        Repo(REPO, "alice").prepare()
    card = make_card()
    with pytest.raises(HubError, match=message) as caught:
        Benchmark.train_and_push_to_hub(card, repo_id=REPO, token=token)
    assert not Path(card["bench_save_dir"]).exists()
    assert "hf_secret" not in "".join(traceback.format_exception(caught.value))


def test_a_bad_card_leaves_no_repo_behind(hub, make_card):
    for card in (make_card(repo_id=REPO, task_args={"x": 1}), make_card()):
        with pytest.raises(ConfigError):
            Benchmark.train_and_push_to_hub(card, token="alice")
    assert hub.requests == []


def test_a_stored_login_is_used_and_a_bare_name_is_the_user_s(hub, first):
    Path(hf.constants.HF_TOKEN_PATH).write_text("alice\n")
    first.push_to_hub("bench")
    assert versions() == {"v1": first.fingerprint}


def test_a_private_bundle_is_never_pushed_to_a_public_repo(hub, first, second):
    first.push_to_hub(REPO, token="alice")
    with pytest.raises(HubError, match="is public"):
        second.push_to_hub(REPO, token="alice", private=True)
    assert list(versions()) == ["v1"]


def test_an_unknown_licence_stops_a_push_before_training_and_no_local_build(hub, make_card):
    card = make_card() | {"license": "CC-BY"}
    with pytest.raises(HubError, match="does not take the licence 'cc-by'"):
        Benchmark.train_and_push_to_hub(card, repo_id=REPO, token="alice")
    assert hub.hub.repos == {}
    assert not list(Path(card["bench_save_dir"]).glob("*"))
    assert Benchmark.load_pretrained(Benchmark.train(card).path).config.license == "cc-by"


def test_a_repo_of_other_things_is_not_emptied(hub, first):
    repo = Repo(REPO, "alice")
    repo.prepare()
    commit = repo.commit({"thesis.tex": b"..."}, "Mine", parent=repo.resolve())
    with pytest.raises(HubError, match="would remove its files"):
        first.push_to_hub(REPO, token="alice")
    assert repo.resolve() == commit


def test_a_bundle_damaged_since_loading_is_not_pushed(hub, second):
    second.checkpoints[0].write_bytes(b"")
    with pytest.raises(IntegrityError):
        second.push_to_hub(REPO, token="alice")
    assert hub.requests == []


def test_no_token_and_no_local_path_is_pushed_stored_or_printed(hub, make_card, tmp_path, capfd):
    hub.hub.organizations["lab"].append("hf_secret")
    bench = Benchmark.train_and_push_to_hub(make_card(), repo_id="lab/x", token="hf_secret")
    (bench.path / "notes.txt").write_text(str(tmp_path))
    bench.push_to_hub("lab/y", token="hf_secret")
    Benchmark.explain_and_push_to_hub("lab/x", GradDot, repo_id="lab/z", token="hf_secret")
    loaded = Benchmark.load_pretrained("lab/y", token="hf_secret")
    loaded.evaluate(GradDot, explanations_repo="lab/z").to_json(tmp_path / "home/result.json")
    commits = [commit for repo in hub.hub.repos.values() for commit in repo.commits.values()]
    texts = [blob.content for commit in commits for blob in commit.files.values()]
    texts += [commit.title.encode() for commit in commits]
    texts += [path.read_bytes() for path in (tmp_path / "home").rglob("*") if path.is_file()]
    for text in [*texts, "".join(capfd.readouterr()).encode()]:
        assert b"hf_secret" not in text
        assert tmp_path.name.encode() not in text


def test_the_card_is_tagged_for_listing_and_its_example_runs(hub, first, capsys):
    first.push_to_hub(REPO, token="alice")
    first.push_to_hub("alice/hidden", token="alice", private=True)
    Benchmark.explain_and_push_to_hub(
        first, GradDot, repo_id="alice/z", token="alice", max_eval_n=2
    )
    assert published_benchmarks() == {REPO: False}
    assert published_benchmarks("alice", "alice") == {REPO: False, "alice/hidden": True}
    assert published_benchmarks("bob") == {}
    card = hf.DatasetCard.load(REPO)
    card.validate()
    exec(card.text.split("```python")[1].split("```")[0], scope := {})
    assert scope["bench"].repo_id == REPO
    assert json.loads(capsys.readouterr().out.split()[0]) == scope["result"]["score"]
