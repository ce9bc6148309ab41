"""What earlier releases stored still opens, under the same hashes and with the same scores."""

import json
import shutil
from functools import cache
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tdahub import Benchmark, BenchmarkResult, Comparison
from tdahub.benchmarks import SuiteComparison
from tdahub.benchmarks.core.method import Method
from tdahub.benchmarks.explain.attribution import passes_of
from tdahub.config.documents import read_yaml
from tdahub.leaderboard import Leaderboard
from tests.fixtures.given import GIVEN
from tests.fixtures.runs import QUERIES, RUNS, UNSOLVED

pytestmark = pytest.mark.filterwarnings("ignore:The entry .* may not be what")

FIXTURES = Path(__file__).parent / "fixtures"
V1 = FIXTURES / "v1"
RESULTS = sorted(FIXTURES.glob("*/results/*.json"))
each_result = pytest.mark.parametrize("path", RESULTS, ids=lambda path: path.stem)
each_bundle = pytest.mark.parametrize(
    "path", [path for path in RESULTS if "grad_dot" in path.name], ids=lambda path: path.stem
)


@cache
def bench_of(result):
    return Benchmark.load_pretrained(result.parents[1] / "bundles" / result.name.split(".")[0])


def close(expected):
    return pytest.approx(expected, abs=1e-6)


@each_bundle
def test_a_bundle_opens_whole_with_its_fingerprint_and_queries(path):
    bench, stored = bench_of(path), json.loads(path.read_text())
    evidence = json.loads((bench.path / "evidence.json").read_text())
    assert (bench.fingerprint, bench.task) == (stored["fingerprint"], stored["task"])
    assert len(bench.train_dataset) == evidence["rows"]["train"]
    assert len(bench.train_dataset.transform_indices) == evidence["rows"]["planted"]
    queries = bench.queries(QUERIES)
    assert queries.ids.tolist() == stored["query_ids"]
    sanity = bench.sanity_check()
    for name, value in evidence["sanity_check"].items():
        assert sanity[name] == pytest.approx(value, rel=1e-3), name


@pytest.mark.parametrize("path", sorted(V1.glob("results/*.grad_dot.json")), ids=lambda p: p.stem)
def test_a_bundle_is_still_what_its_card_built(path):
    bench = bench_of(path)
    card = read_yaml(bench.path / "config.yaml") | {"bench_save_dir": bench.path.parent}
    assert Benchmark.from_config(card).fingerprint == bench.fingerprint


@each_result
def test_a_cache_entry_is_found_under_its_key_and_gives_the_stored_result(path):
    result = bench_of(path).evaluate(
        *RUNS[path.name.split(".")[1]],
        max_eval_n=QUERIES,
        cache_dir=path.parents[1] / "explanations",
        use_cached_expl=True,
    )
    if path.parts[-3].startswith("v1"):
        assert result.caveats == ["its code cannot be checked, as the cache entry has format 1"]
    stored = json.loads(path.read_text())
    for key, value in stored["values"].items():
        assert result[key] == close(value), key
        interval = stored["ci"][key]
        is_share = stored["task"] == "data_selection" or key == "flipped"
        if interval and is_share and stored["format_version"] == 1:
            # Stored before shares ended at 0 and 1, and before the selection's own noise counted.
            low, high = result.ci[key]
            assert 0 <= low <= max(interval[0], 0) + 1e-6 < min(interval[1], 1) - 1e-6 <= high <= 1
        else:
            assert result.ci[key] == (interval and close(tuple(interval))), key
    for key, values in stored["per_query"].items():
        assert result.per_query[key].tolist() == close(values), key


@pytest.mark.parametrize(
    "name",
    [
        "shortcut",
        "subclasses",
        "mixed",
        "mislabeling",
        "reviews",
        "completions",
        "table",
        "chat",
        "vision",
    ],
)
def test_grad_dot_computes_today_what_the_cache_holds(name):
    bench = bench_of(*FIXTURES.glob(f"*/results/{name}.grad_dot.json"))
    (block,) = FIXTURES.glob(f"*/explanations/{name}-GradDot-*/*.safetensors")
    stored = load_file(block)["attributions"]
    (run,) = passes_of(bench._loaded, Method(*RUNS["grad_dot"]), bench.queries(QUERIES), 0)
    assert (torch.cat(list(run.blocks())) - stored).abs().max() <= 1e-3 * stored.abs().max()


def test_a_cache_entry_of_format_3_keeps_the_explainers_doubt():
    bench, folder = bench_of(V1 / "results/classes"), FIXTURES / "v3_doubted/explanations"
    with pytest.warns(UserWarning, match="Of the entry .*: After 1 iterations"):
        result = bench.evaluate(
            *UNSOLVED, max_eval_n=QUERIES, cache_dir=folder, use_cached_expl=True
        )
    assert result.caveats[-1].startswith("After 1 iterations, conjugate gradients")


@each_result
def test_a_result_opens_and_loses_nothing_when_written_again(path):
    stored = json.loads(path.read_text())
    again = json.loads(BenchmarkResult.from_json(path).to_json())
    assert {key: again[key] for key in stored} == stored


def test_a_comparison_opens_with_its_scores_and_paired_difference():
    stored = json.loads((V1 / "comparison.json").read_text())["results"]
    scores = {name: result["values"]["score"] for name, result in stored.items()}
    comparison = Comparison.from_json(V1 / "comparison.json")
    assert {name: result["score"] for name, result in comparison.results.items()} == scores
    mean, _, _ = comparison.difference("grad_cos", "grad_dot")
    assert mean == close(scores["grad_cos"] - scores["grad_dot"])


def test_a_comparison_of_format_3_keeps_its_memory_and_stored_bytes():
    path = FIXTURES / "v5_costs/comparison.json"
    stored = json.loads(path.read_text())["results"]["logra"]
    result = Comparison.from_json(path).results["logra"]
    assert result.peak_bytes == stored["peak_bytes"] > 0
    assert result.stored_bytes_per_row == stored["stored_bytes_per_row"] > 0
    assert result["score"] == close(stored["score"])


def test_a_slim_bundles_stored_result_is_that_of_a_new_run_also_on_fewer_queries():
    bench = bench_of(FIXTURES / "v6_slim/results/slim")
    table = bench.compare(
        {"now": RUNS["grad_dot"]}, with_results=True, baselines=False, max_eval_n=5
    )
    now, then = table.results["now"], table.results["dot"]
    assert (then["score"], then.n_queries) == (close(now["score"]), 5)
    assert then.ci["score"] == pytest.approx(now.ci["score"], abs=1e-3)


def lasting_scores(rows):
    """Review replaces input similarity by the best of its family."""
    return {row["name"]: row["score"] for row in rows if "input_similarity" not in row["name"]}


def test_a_board_shows_its_standings_and_reviews_what_was_pending(tmp_path):
    board = Leaderboard(shutil.copytree(V1 / "board", tmp_path / "board"))
    stored, shown = json.loads((V1 / "standings.json").read_text()), board.show(baselines=True)
    for bench_id, rows in stored.items():
        assert [{key: row[key] for key in rows[0]} for row in shown[bench_id]] == rows
    assert "Gradient dot" in board.render().read_text()

    (verdict,) = board.review(V1 / "bundles" / "lds.sealed")
    assert verdict.status == "accepted", verdict.reason
    for bench_id, rows in board.show(baselines=True).items():
        now = {row["name"]: row["score"] for row in rows}
        assert now.pop("pending") is not None
        before = lasting_scores(stored[bench_id])
        assert {name: now[name] for name in before} == close(before)


def test_a_board_of_retrained_benchmarks_keeps_its_scores_through_a_review(tmp_path):
    board = Leaderboard(shutil.copytree(FIXTURES / "v2_causal/board", tmp_path / "board"))
    stored = json.loads((FIXTURES / "v2_causal/standings.json").read_text())
    assert board.show(baselines=True) == stored
    board.review(workers=1)
    for bench_id, rows in board.show(baselines=True).items():
        before = lasting_scores(stored[bench_id])
        assert {row["name"]: row["score"] for row in rows if row["name"] in before} == close(before)


def assert_shown_as_stored(shown, stored):
    """The overall standing has taken the place of the means over each kind of benchmark."""
    keys = stored.keys() - {"format_version", "suites"}
    assert {key: shown[key] for key in keys} == {key: stored[key] for key in keys}


def test_a_board_of_format_2_keeps_its_audit_commands_and_costs(tmp_path):
    board = Leaderboard(shutil.copytree(FIXTURES / "v3_board/board", tmp_path / "board"))
    stored, shown = json.loads((FIXTURES / "v3_board/standings.json").read_text()), board.to_dict()
    assert_shown_as_stored(shown, stored)
    assert "/srv/board/benchmarks/audited -e grad_dot" in board.render().read_text()
    assert [verdict.status for verdict in board.review()] == ["accepted"]


def test_a_board_of_format_3_keeps_its_scores_and_caveats_through_a_review(tmp_path):
    folder = FIXTURES / "v4_selection"
    board = Leaderboard(shutil.copytree(folder / "board", tmp_path / "board"))
    stored = json.loads((folder / "standings.json").read_text())
    assert_shown_as_stored(board.to_dict(), stored)
    before = board.show()["fixed_selection"]
    board.review(workers=1)
    (row,) = board.show()["fixed_selection"]
    assert (row["score"], row["caveats"]) == (close(before[0]["score"]), before[0]["caveats"])
    result = Benchmark.load_pretrained(folder / "bundles/fixed_selection").evaluate(*RUNS["recipe"])
    assert (result.audit.queries, result.n_queries) == (10, 10)


def test_a_pass_of_format_3_stands_in_its_bundle_and_on_a_board_of_format_4(tmp_path):
    folder = shutil.copytree(FIXTURES / "v6_audit", tmp_path / "copy")
    result = Benchmark.load_pretrained(folder / "bundles/passed").evaluate(*RUNS["grad_dot"])
    assert (result.audit.format_version, result.audit.passed) == (3, True)
    assert Leaderboard(folder / "board").to_dict()["benchmarks"]["passed"]["audit"]["passed"]


def test_a_board_of_format_4_keeps_its_stored_results_and_its_overall_standing(tmp_path):
    folder = FIXTURES / "v6_board"
    board = Leaderboard(shutil.copytree(folder / "board", tmp_path / "board"))
    stored = json.loads((folder / "standings.json").read_text())
    # This one is stored with one benchmark only, and so has no mean place.
    assert stored["overall"]["rows"].pop(4)["name"] == "grad_cos (stored)"
    assert_shown_as_stored(board.to_dict(), stored)
    board.review()
    assert board.to_dict()["overall"] == stored["overall"]
    card = board.benchmark("credited")[0].config
    assert (card.authors, card.citation) == (["A. Author"], "@misc{ours, title = {Ours}}")


def test_a_saved_audit_and_a_pooled_table_still_open():
    folder = FIXTURES / "v3_audited"
    verdict = json.loads((folder / "bundles/audited/audit.json").read_text())
    result = Benchmark.load_pretrained(folder / "bundles/audited").evaluate(*RUNS["grad_dot"])
    assert result.to_dict()["audit"] == verdict
    stored = json.loads((folder / "suite.json").read_text())["scores"]["audited"]
    suite = SuiteComparison.from_json(folder / "suite.json")
    for name, scores in stored.items():
        low, high = scores["ci"]["score"]  # stored before intervals ended at a score's limits
        expected = scores["values"]["score"], max(low, 0), min(high, 1)
        assert suite.score("audited", name) == close(expected)


@pytest.mark.parametrize("name", GIVEN)
def test_inputs_of_several_tensors_come_back_as_they_were_given(name):
    model, rows = GIVEN[name]
    bench = Benchmark.load_pretrained(FIXTURES / "v3_given/bundles" / name, model=model)
    for (found, label), (inputs, given) in zip(bench.train_dataset, rows, strict=True):
        assert label == given
        for key, tensor in inputs.items():
            assert (found[key].dtype, found[key].tolist()) == (tensor.dtype, tensor.tolist())
