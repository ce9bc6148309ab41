import json

import pytest
from typer.testing import CliRunner

from tdahub.cli import app
from tdahub.errors import ConfigError

SMALL = "digits_fixed_lds_99"


def run(*words):
    result = CliRunner().invoke(app, [*map(str, words)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_results_reads_no_rows_and_writes_every_kind_of_table(monkeypatch, tmp_path):
    monkeypatch.delattr("tdahub.benchmarks.loader.load_table")
    assert "ekfac tuned" in run("results", "text_core", "--offline")
    latex = run("results", SMALL, "--format", "latex", "--report", page := tmp_path / "page.html")
    assert r"\begin{table}" in latex
    assert "CPU seconds" in page.read_text()
    (comparison,) = json.loads(run("results", SMALL, "--max-eval-n", 7, "--json"))["comparisons"][
        SMALL
    ]
    assert {len(result["query_ids"]) for result in comparison["results"].values()} == {7}


def test_a_new_run_of_a_stored_method_has_its_score():
    found = json.loads(run("evaluate", SMALL, "-e", "ekfac", "--with-results", "--json"))
    assert found["ekfac"]["score"] == pytest.approx(found["ekfac (stored)"]["score"], abs=1e-4)
    scores = json.loads(run("results", SMALL, "--recompute", "grad_dot tuned", "--json"))["scores"]
    then, now = (each["values"]["score"] for each in scores[SMALL].values())
    assert now == pytest.approx(then, abs=1e-4)
    with pytest.raises(ConfigError, match="stores no result 'ekfak'.*ekfac"):
        run("results", SMALL, "--recompute", "ekfak")
