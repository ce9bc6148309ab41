"""What a board must not lose, and what it must not give away."""

import html
from pathlib import Path

import pytest
from typer.testing import CliRunner

from tdahub.cli import app
from tdahub.leaderboard import Leaderboard
from tests.fixtures.runs import UNSOLVED
from tests.interruptions import each_stop
from tests.leaderboard.boards import QUERIES, built, noise


@pytest.mark.filterwarnings("ignore:After 1 iterations")
def test_a_caveat_follows_its_attributions_to_the_board_and_from_there(in_folder):
    board = in_folder.board()
    in_folder.submit("unsolved", *UNSOLVED, benchmarks=["classes"])
    (answer,) = in_folder.review()
    file = Path(in_folder.location, "entries/unsolved/classes.safetensors")
    in_folder.submit("copy", attributions={"classes": file})
    in_folder.review()
    (caveat,) = built("classes").evaluate(*UNSOLVED, max_eval_n=QUERIES).caveats
    assert built("classes").score(file, QUERIES).caveats == [caveat]
    assert [row["caveats"] for row in in_folder.rows().values()] == [[caveat]] * 2
    printed = CliRunner().invoke(app, ["leaderboard", "show", in_folder.location]).stdout
    for text in (
        answer.reason,
        html.unescape(board.render().read_text()),
        " ".join(printed.split()),
    ):
        assert caveat in text
    assert "unsolved ‡" in printed


def test_a_review_that_is_stopped_leaves_the_old_entry_or_the_new(in_folder):
    def shown():
        return in_folder.rows()["mine"]["sha256"]

    in_folder.submit("mine")
    in_folder.review()
    old, seen = shown(), []
    in_folder.submit("mine", attributions={"classes": (noise(1), in_folder.ids)})
    for _ in each_stop(in_folder.location, in_folder.review):
        seen.append(shown())
        in_folder.review()
        assert shown() != old
        assert not Path(in_folder.location, ".landing").exists()
    assert set(seen) == {old, shown()}


def test_a_board_holds_no_path_of_its_keeper_who_still_finds_the_sealed_truth(in_folder):
    in_folder.submit("mine")
    assert [each.status for each in Leaderboard(in_folder.location).review()] == ["accepted"]
    in_folder.board().render()
    home = str(built("lds").path.parent).encode()
    files = [path for path in Path(in_folder.location).rglob("*") if path.is_file()]
    assert [path for path in files if home in path.read_bytes()] == []
