import huggingface_hub as hf
import pytest

from tdahub.errors import HubError
from tdahub.hub.repo import Repo
from tdahub.leaderboard.hub import HubPlace
from tests.hub.faults import PASSING_FAULTS, comments, inject, push_to

ENTRY = {"entries/bob/scores.safetensors": b"\0scores"}


@pytest.fixture
def board(hub):
    repo = HubPlace("alice/board", "alice")
    repo.prepare()
    return repo


def merge(repo, pull):
    repo.api.merge_pull_request(repo.id, pull.number, repo_type="dataset")


def test_a_pull_request_is_changed_by_its_author_and_merged_by_the_owner(board):
    start, bob = board.resolve(), HubPlace(board.id, "bob")
    pull = bob.propose(ENTRY, "Add bob", "My method")
    with pytest.raises(hf.errors.HfHubHTTPError, match="403"):
        push_to(HubPlace(board.id, "carol"), pull.number, {"x": b"x"})
    second = push_to(bob, pull.number, {"entries/bob/notes": b"n"})
    board.commit({"board.json": b"{}"}, "Meanwhile", parent=start)
    assert board.pulls() == [pull]
    assert sorted(board.proposal(pull, second).changed) == ["entries/bob/notes", *ENTRY]
    with pytest.raises(hf.errors.HfHubHTTPError, match="403"):
        merge(bob, pull)
    merge(board, pull)
    assert {*ENTRY, "entries/bob/notes", "board.json"} < set(board.files(board.resolve()))
    assert board.pulls() == []


def test_a_conflicting_pull_request_is_not_merged(board):
    pull = HubPlace(board.id, "bob").propose({"a": b"bob"}, "Add a", "")
    board.commit({"a": b"alice"}, "Add a", parent=board.resolve())
    with pytest.raises(hf.errors.HfHubHTTPError, match="409"):
        merge(board, pull)


@pytest.mark.parametrize("fault", PASSING_FAULTS)
def test_each_step_happens_once_whatever_became_of_its_answer(hub, board, fault):
    met = [inject(hub, f"POST .*/{step}", fault) for step in ("commit/", "status")]
    pull = HubPlace(board.id, "bob").propose(ENTRY, "Add bob", "Mine")
    assert HubPlace(board.id, "bob").propose(ENTRY, "Add bob", "Mine") == pull
    board.close(pull, "No")
    assert all(met)
    assert comments(board, 1) == [("bob", "Mine"), ("alice", "No")]
    assert board.pulls() == []


@pytest.mark.parametrize("token", ["bob:read", "bob:files"])
def test_a_token_that_may_not_open_pull_requests_is_told_so(board, token):
    with pytest.raises(HubError, match="403.*token that may open pull requests"):
        HubPlace(board.id, token).propose(ENTRY, "Add bob", "")


def test_the_hub_is_asked_once_whose_a_token_is(hub):
    assert [Repo("lab/x", token).user() for token in ("ann", "ben") * 2] == ["ann", "ben"] * 2
    assert hub.requests == ["GET /api/whoami-v2"] * 2


def test_a_static_space_takes_a_page(hub):
    space = Repo("alice/page", "alice", kind="space")
    space.prepare()
    commit = space.commit({"index.html": b"<p>Hi"}, "Render", parent=space.resolve())
    assert space.read(commit, "index.html", space.files(commit)["index.html"]) == b"<p>Hi"
    assert space.api.space_info(space.id).sdk == "static"
