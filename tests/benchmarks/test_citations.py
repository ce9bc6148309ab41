import pytest

from tdahub import Benchmark
from tdahub.errors import ConfigError
from tdahub.explainers import GradDot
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
