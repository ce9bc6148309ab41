import re
import runpy
from pathlib import Path

from tdahub import Benchmark
from tdahub.benchmarks.publication import published_benchmarks
from tdahub.hub.repo import Repo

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
