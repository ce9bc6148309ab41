import re
import shutil
import subprocess

import pytest
from typer.testing import CliRunner

from tdahub import Benchmark
from tdahub.benchmarks.core.method import Method
from tdahub.benchmarks.evaluate.baselines import is_trivial
from tdahub.cli import app
from tdahub.config.builtin import builtin_cards
from tdahub.config.card import load_card
from tdahub.errors import ConfigError
from tdahub.explainers import GradDot
from tdahub.explainers.registry import _BUILT_IN, resolve_explainer
from tdahub.results.citations import bibtex
from tests.hub.faults import hub  # noqa: F401

PAPER = "@article{ours,\n  title = {Small <digits>},\n  year = {2027}\n}"
CREDIT = {"authors": ["A. Author", "R&D *Lab*"], "citation": PAPER}


def test_credit_joins_a_finished_bundle_and_changes_no_hash(make_card, tmp_path):
    plain = Benchmark.train(make_card())
    cache = {"max_eval_n": 5, "cache_dir": tmp_path / "cache"}
    before = plain.evaluate(GradDot, **cache)
    Benchmark.train(make_card(**CREDIT))
    credited = Benchmark.load_pretrained(plain.path)
    assert (credited.config.authors, credited.config.citation) == tuple(CREDIT.values())
    after = credited.evaluate(GradDot, use_cached_expl=True, **cache)
    assert (after.cached, after.recipe) == (True, before.recipe)
    anew = Benchmark.train(make_card(**CREDIT, bench_save_dir=tmp_path / "anew"))
    assert anew.fingerprint == credited.fingerprint == plain.fingerprint


def test_credit_travels_to_the_hub_and_stands_once_on_its_page(make_card, hub):  # noqa: F811
    Benchmark.train(make_card(**CREDIT)).push_to_hub("alice/first", token="alice")
    Benchmark.load_pretrained("alice/first").push_to_hub("alice/second", token="alice")
    bench = Benchmark.load_pretrained("alice/second")
    page = (bench.path / "README.md").read_text()
    assert bench.config.citation == PAPER
    assert page.count("    @article{ours,") == page.count(r"By A. Author, R&amp;D \*Lab\*.") == 1


@pytest.mark.parametrize("text", ["Author et al., 2027", PAPER[:-1]])
def test_a_citation_must_be_bibtex(make_card, text):
    with pytest.raises(ConfigError, match="citation: it must be BibTeX"):
        Benchmark.train(make_card(citation=text))


def keys(text):
    return re.findall(r"(?m)^@\w+{(.*),$", text)


def everything(*cards):
    return bibtex([*cards, *map(load_card, builtin_cards().values())], list(_BUILT_IN))


def test_only_trivial_scores_and_leaving_a_prompts_example_out_have_no_entry():
    [lacking] = [block for block in everything().split("\n\n") if "has no entry" in block]
    *uses, _ = lacking.splitlines()
    assert all(use.startswith("% method: ") for use in uses)
    for name in (use.removeprefix("% method: ") for use in uses):
        assert name == "leave_one_out" or is_trivial(Method(resolve_explainer(name), None)), name


def test_cite_gives_each_entry_once_and_builds_nothing():
    words = "cite cifar_linear_datamodeling sst2_tiny_linear_datamodeling -e KernelTRAK"
    text = CliRunner().invoke(app, words, catch_exceptions=False).stdout
    expected = {"krizhevsky2009learning", "socher2013recursive", "turc2019well", "park2023trak"}
    assert expected < set(keys(text))
    assert len(keys(text)) == len(set(keys(text)))
    assert "% task: linear_datamodeling\n% method: kernel_trak\n@inproceedings{park2023" in text


def test_a_benchmark_cites_its_own_paper_and_its_data(make_card):
    text = Benchmark.train(make_card(**CREDIT)).citation
    assert keys(text)[:3] == ["ours", "tdahub", "alpaydin1998optical"]


@pytest.mark.skipif(not shutil.which("bibtex"), reason="bibtex is not on PATH")
def test_bibtex_reads_every_entry_whatever_a_card_says(make_card, tmp_path):
    truth = {"truth": {"credit": "a@b.org {"}}
    card = load_card(make_card(authors=["R&D {Lab", "B. Author"], task_args=truth))
    text = everything(card)
    (tmp_path / "all.bib").write_text(text)
    (tmp_path / "all.aux").write_text("\\citation{*}\n\\bibstyle{plain}\n\\bibdata{all}\n")
    run = subprocess.run(["bibtex", "all"], cwd=tmp_path, capture_output=True, text=True)
    assert (run.returncode, "Warning" in run.stdout) == (0, False), run.stdout
    listed = (tmp_path / "all.bbl").read_text()
    assert (listed.count("\\bibitem"), "R\\&D Lab" in listed) == (len(keys(text)), True)
