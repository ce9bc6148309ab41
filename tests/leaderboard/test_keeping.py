"""What a board tells its keeper."""

import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from tdahub import Benchmark
from tdahub.cli import app
from tdahub.errors import HubError, IntegrityError
from tdahub.explainers import LeaveOneOut
from tdahub.hub.repo import Repo
from tdahub.leaderboard import Leaderboard
from tdahub.testing.hub_server.state import Response
from tests.benchmarks.tasks.test_in_context_datamodeling import additive, card  # noqa: F401
from tests.hub.faults import inject

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture
def board(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(FIXTURES / "v1/bundles/lds.sealed", "vault")
    return Leaderboard(shutil.copytree(FIXTURES / "v1/board", tmp_path / "board"))


def test_a_path_to_sealed_truth_never_reaches_the_hub(board, hub):
    for missing in ("vault/typo.safetensors", "vault/typo.sealed"):
        with pytest.raises(IntegrityError, match="does not hold the sealed truth"):
            board.review(missing)
    (file,) = Path("vault").glob("*.safetensors")
    assert [verdict.status for verdict in board.review(str(file))] == ["accepted"]
    assert hub.requests == []


def test_a_refused_read_does_not_ask_for_write_access(hub):
    inject(hub, "GET", lambda answer: Response(403))
    with pytest.raises(HubError, match="token that may read"):
        Repo("alice/board").resolve()


def test_show_counts_what_awaits_review(board):
    shown = CliRunner().invoke(app, "leaderboard show ./board")
    assert "review`: 1." in shown.stderr
    assert "mean place" in shown.stdout
    assert "<pre>BOARD=" in board.render().read_text()


def test_init_warns_of_open_lds(tmp_path, capsys):
    members = [FIXTURES / "v1_text/bundles/table", FIXTURES / "v1/bundles/classes"]
    Leaderboard.init(tmp_path / "board", members)
    assert capsys.readouterr().err.count("is no sealed truth") == 1


def test_an_evaluator_goes_to_the_benchmarks_that_take_one(card, tmp_path):  # noqa: F811
    bench = Benchmark.train(card(), evaluator=additive)
    board = Leaderboard.init(tmp_path / "board", [bench, FIXTURES / "v1/bundles/classes"])
    receipt = board.submit("loo", LeaveOneOut, evaluator=additive)
    assert receipt.scores == {"prompted": pytest.approx(1)}
