"""A board beside its benchmarks' stored results, and a board that gains a benchmark."""

import json
import shlex
import shutil

import pytest
from typer.testing import CliRunner

from tdahub import Benchmark
from tdahub.benchmarks import compare_suite
from tdahub.cli import app
from tdahub.errors import ConfigError, IntegrityError
from tdahub.explainers import GradCos, GradDot, Similarity
from tdahub.leaderboard import Leaderboard
from tests.browser import PHONE, browser, cut_off, visit  # noqa: F401
from tests.leaderboard.boards import CARD, built

# ruff: noqa: F811


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    """Two benchmarks with stored results, on 30 queries and on 20."""
    common = {**CARD, "bench_save_dir": tmp_path_factory.mktemp("filled")}
    lds = {"id": "open", "task": "linear_datamodeling", "task_args": {"subsets": 16, "seeds": 1}}
    classes = {"id": "hits", "task": "class_detection"}
    benches = [Benchmark.train(common | card) for card in (lds, classes)]
    for bench, count in zip(benches, (30, 20), strict=True):
        bench.save_results(bench.compare({"dot": GradDot, "cos": GradCos}, max_eval_n=count))
    return benches


def by_name(board, bench_id):
    return {row["name"]: row for row in board.show(baselines=True)[bench_id]}


def test_an_entry_stands_among_the_stored_results_as_it_does_in_a_suite(filled, tmp_path):
    board = Leaderboard.init(tmp_path / "board", filled)
    assert by_name(board, "open")["dot (stored)"]["score"] == filled[0].results()["dot"]["score"]
    assert board.show() == {"open": [], "hits": []}
    board.submit("mine", Similarity)
    board.review()
    suite = compare_suite(filled, {"mine": Similarity}, with_results=True, cost=False)
    for bench_id, ranks in suite.ranks.items():
        rows = by_name(board, bench_id).items()
        assert {name.split()[0]: row["rank"] for name, row in rows} == ranks
    rows = board.to_dict()["overall"]["rows"]
    shown = {row["name"].split()[0]: (row["mean"], row["best"], row["worst"]) for row in rows}
    assert shown == suite.overall
    assert by_name(board, "open")["dot (stored)"]["seconds"] is None
    with pytest.raises(IntegrityError, match="kept for the results"):
        board.submit("EKFAC (Stored)", GradDot)


def test_a_stored_method_is_not_put_last_on_a_benchmark_that_it_was_not_run_on(filled, tmp_path):
    board = Leaderboard.init(tmp_path / "board", [filled[0], built("classes")])
    board.submit("mine", GradDot)
    board.review()
    names = {row["name"] for row in board.to_dict()["overall"]["rows"]}
    assert "dot (stored)" in by_name(board, "open").keys() - names
    assert {"mine", "random (baseline)"} <= names


def test_fewer_queries_keep_the_stored_results_and_other_queries_say_that_they_do_not(
    filled, tmp_path, capsys
):
    fewer = Leaderboard.init(tmp_path / "fewer", filled[0], max_eval_n=10)
    expected = filled[0].evaluate(GradDot, max_eval_n=10)["score"]
    assert by_name(fewer, "open")["dot (stored)"]["score"] == pytest.approx(expected)
    sealed = Benchmark.load_pretrained(shutil.copytree(built("lds").path, tmp_path / "lds"))
    sealed.save_results(sealed.compare({"dot": GradDot}, baselines=False))
    cases = [(filled[0], {"max_eval_n": 31}), (filled[0], {"eval_seed": 1}), (sealed, {})]
    for at, (bench, draw) in enumerate(cases):
        assert not by_name(Leaderboard.init(tmp_path / str(at), bench, **draw), bench.config.id)
        assert "will not show the stored results" in capsys.readouterr().err


def test_a_board_gains_a_benchmark_and_loses_no_entry_or_pull_request(site, filled):
    site.submit("early", GradDot)
    site.review()
    site.submit("waiting")
    before, board, new = site.rows("lds"), site.board(), filled[0]
    if not site.place().folder:
        shutil.copytree(new.path, copy := new.path.with_name("pushed"), dirs_exist_ok=True)
        Benchmark.load_pretrained(copy).push_to_hub(new := "alice/open", token="alice")
    board.add(new)
    files = site.files()
    board.add(new)
    assert (site.files(), site.rows("lds")) == (files, before)
    assert "dot (stored)" in by_name(board, "open")
    with pytest.raises(ConfigError, match="other queries"):
        board.add(new, max_eval_n=5)
    assert [verdict.status for verdict in site.review()] == ["accepted"]
    site.submit("early", GradDot)
    site.review()
    rows = by_name(board, "open")
    assert rows["early"]["score"] == pytest.approx(rows["dot (stored)"]["score"])
    assert site.rows("lds")["early"]["score"] == before["early"]["score"]
    assert set(site.rows()) == {"early", "waiting"}


def test_an_entrys_commands_keep_to_each_benchmarks_queries(filled, tmp_path):
    run, folder = CliRunner().invoke, str(tmp_path / "board")
    Leaderboard.init(folder, filled[0], location=folder)
    with pytest.raises(ConfigError, match="leaderboard add"):
        Leaderboard.init(folder, filled)
    assert "hits: open" in run(app, ["leaderboard", "add", folder, str(filled[1].path)]).stdout
    board = Leaderboard(folder)
    scores = board.submit("mine", GradDot).scores
    board.review()
    commands = board.to_dict()["entries"]["mine"]["command"].splitlines()
    printed = [json.loads(run(app, [*shlex.split(c)[1:], "--json"]).stdout) for c in commands]
    assert [each["grad_dot"]["score"] for each in printed] == pytest.approx([*scores.values()])


def test_the_page_shows_the_overall_standing_and_filters_stored_results(filled, tmp_path, visit):
    board = Leaderboard.init(tmp_path / "board", filled)
    board.submit("partial", GradDot, benchmarks=["hits"])
    board.review()
    seen = visit(board.render())
    tab, rows = seen.page, "#overall tbody tr:not([hidden])"
    tab.set_viewport_size(PHONE)
    tab.select_option("#tables", "overall")
    assert "on 1 of 2 benchmarks" in tab.inner_text(f"{rows}[data-name=partial]")
    assert cut_off(tab) == []
    tab.uncheck("[name=baselines]")
    assert tab.locator(rows).count() == 3
    tab.uncheck("[name=stored]")
    assert (tab.locator(rows).count(), seen.problems) == (1, [])
