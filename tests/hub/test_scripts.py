import re
import runpy
from pathlib import Path

import pytest
from typer.testing import CliRunner

from tdahub import Benchmark
from tdahub.cli import app
from tdahub.config.builtin import builtin_suites
from tdahub.explainers import GradDot, Random
from tdahub.hub.repo import Repo
from tdahub.hub.resources import published_benchmarks
from tdahub.leaderboard import Leaderboard
from tdahub.store.catalog import unpacked

ROOT = Path(__file__).parents[2]


def script(name):
    return runpy.run_path(str(ROOT / "scripts" / name))["main"]


def test_the_example_scores_published_explanations_as_their_author_does(hub, capsys):
    runpy.run_path(str(ROOT / "examples/publish_and_load.py"))
    published, computed = re.findall(r"GradDot, .*: (.*)", capsys.readouterr().out)
    assert published == computed
    assert float(published) > 0.5
    assert hub.requests == []


def test_the_hub_check_passes_and_cleans_up(hub, monkeypatch, capsys):
    monkeypatch.setenv("HF_TOKEN", "alice")
    assert script("check_hub.py")(["lab"]) == 0
    assert capsys.readouterr().out.count("\nok ") == 21
    assert hub.hub.repos == {}


def test_built_in_cards_are_published_once_under_their_names(hub, monkeypatch):
    publish, words = script("publish_builtin.py"), ["lab", "digits_class*", "digits_top_k*"]
    assert publish(words) == 1  # no token
    monkeypatch.setenv("HF_TOKEN", "alice")
    assert publish(words) == publish(words) == 0
    found = list(published_benchmarks())
    assert found == ["lab/digits_class_detection", "lab/digits_top_k_cardinality"]
    assert [Repo(name).tags() for name in found] == [["v1"], ["v1"]]
    monkeypatch.setenv("TDAHUB_NAMESPACE", "lab")
    assert Benchmark.load_pretrained("digits_class_detection").repo_id == found[0]


def test_shipped_bundles_are_published_as_they_are_with_a_board_that_can_grow(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "alice")
    publish, first, later = script("publish_builtin.py"), *builtin_suites()["digits_core"][:2]
    assert publish(["lab", first]) == 0
    assert Benchmark.load_pretrained(f"lab/{first}").fingerprint == unpacked(first).fingerprint
    board = Leaderboard("lab/board")
    Leaderboard("lab/board", token="bob").submit("mine", GradDot)
    assert [verdict.status for verdict in board.review()] == ["accepted"]
    assert publish(["lab", first, later]) == 0
    scores = {row["name"]: row["score"] for row in board.show(baselines=True)[first]}
    assert scores["mine"] == pytest.approx(scores["grad_dot (stored)"], abs=1e-3)
    assert board.to_dict()["overall"]["benchmarks"] == [first, later]
    assert Repo(f"lab/{first}").tags() == ["v1"]
    space = Repo("lab/leaderboard", kind="space")
    listed = space.files(head := space.resolve())["index.html"]
    assert b"Mean of 2 benchmarks" in space.read(head, "index.html", listed)


def test_the_projects_board_leaves_out_a_benchmark_that_fails_its_audit():
    belongs = runpy.run_path(str(ROOT / "scripts/publish_builtin.py"))["belongs_on_the_board"]
    assert belongs("pythia_fixed_lds_99")
    assert not belongs("gsm8k_linear_datamodeling")


def test_the_hubs_listing_gives_the_best_stored_score_and_survives_a_strange_repo(hub, make_card):
    bench = Benchmark.train(make_card())
    found = bench.compare({"dot": GradDot, "noise": Random}, baselines=False, max_eval_n=20)
    bench.save_results(found)
    bench.push_to_hub("alice/small", token="alice")
    strange = Repo("alice/strange", "alice")
    strange.prepare()
    files = {"README.md": b"---\ntags: [tdahub]\n---\n", "config.yaml": b"a: ["}
    strange.commit(files, "Not a bundle", parent=strange.resolve())
    _, *lines = CliRunner().invoke(app, "list --hub", catch_exceptions=False).stdout.splitlines()
    best = f"{found.results['dot']['score']:.3f} dot"
    assert [re.split(r"  +", line) for line in lines] == [
        ["alice/small", "public", "class_detection", "linear", "300", "none", best],
        ["alice/strange", "public", "unreadable"],
    ]
