import json
import os
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import save
from scipy.stats import spearmanr

from tdahub.errors import HubError, IntegrityError
from tdahub.explainers import GradDot
from tdahub.leaderboard import folder as folder_place
from tdahub.leaderboard.hub import HubPlace
from tdahub.leaderboard.scorekeeper import Scorekeeper
from tdahub.metrics import QueryMetric, register_metric, unregister_metric
from tests.hub.faults import PASSING_FAULTS, comments, inject, push_to
from tests.leaderboard.boards import QUERIES, ROWS, built, fitted, noise


def perfect():
    bench = built("classes")
    return bench.ground_truth(bench.queries(QUERIES)).relevant.float()


def top_1(matrix):
    return perfect()[range(QUERIES), matrix.argmax(1)].mean().item()


def once_scored(monkeypatch, act):
    """Let `act` happen between the scoring of the next pull request and its commit."""
    examine = Scorekeeper.examine

    def then_act(*arguments):
        monkeypatch.setattr(Scorekeeper, "examine", examine)
        examine(*arguments)
        act()

    monkeypatch.setattr(Scorekeeper, "examine", then_act)


class LeavesAFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_an_entry_has_no_score_until_review_recomputes_it(site):
    site.submit("mine")
    assert site.rows() == {}
    [verdict] = site.review()
    assert (verdict.pull, verdict.author, verdict.status) == (1, "bob", "accepted")
    row = site.rows()["mine"]
    assert row["score"] == pytest.approx(top_1(noise()))
    assert row["sha256"] == site.files()["entries/mine/classes.safetensors"]
    files = site.files()
    assert site.review() == []
    assert site.files() == files


def test_a_fitted_entry_is_flagged_and_ranked_by_its_sealed_score(in_folder):
    site, (bench, queries) = in_folder, in_folder.board().benchmark("lds")
    matrix = fitted(bench, queries)
    site.submit("fitted", attributions={"lds": (matrix, queries.ids)})
    site.submit("honest", GradDot)
    site.submit("noise", attributions={"lds": (noise(), queries.ids)})
    site.review()
    rows, truth = site.rows("lds"), bench.sealed_truth(queries, site.sealed)
    sums, outcomes = matrix @ truth.masks.double().T, truth.outcomes.double().mean(0).T
    sealed = np.mean([spearmanr(a, b).statistic for a, b in zip(sums, outcomes, strict=True)])
    assert rows["fitted"]["public_score"] > 0.99
    assert rows["fitted"]["score"] == round(sealed, 3) < 0.5
    assert [row["score"] for row in rows.values()] == sorted(
        (row["score"] for row in rows.values()), reverse=True
    )
    table = site.board().show(baselines=True)["lds"]
    assert [row["name"] for row in table if row["flagged"]] == ["fitted"]
    assert rows["honest"]["public_score"] == bench.evaluate(GradDot, max_eval_n=QUERIES)["score"]


def test_the_board_tells_nothing_of_the_sealed_truth_but_three_digits(in_folder):
    in_folder.submit("mine", GradDot)
    in_folder.review()
    ledger = json.loads(Path(in_folder.location, "scores.json").read_text())
    table = ledger["benchmarks"]["lds"]
    assert set(table) == {"rows", "noise_ceiling"}
    for row in table["rows"]:
        assert all(value == round(value, 3) for value in [row["score"], *row["ci"]])
        assert all(len(value) == 2 for value in row.values() if isinstance(value, list))
    assert not list(Path(in_folder.location).rglob(f"{built('lds').seal}*"))


def test_each_bad_pull_request_is_refused_with_its_reason_and_changes_nothing(site, tmp_path):
    site.submit("theirs", user="carol")
    site.review()
    before, shown, ran = site.files(), site.board().to_dict(), tmp_path / "ran"
    good, entry = site.entry(), "entries/mine/entry.json"
    nan, infinite = (noise().index_fill(1, torch.tensor([7]), v) for v in (torch.nan, torch.inf))
    payload = pickle.dumps(LeavesAFile(ran))

    def tensors(**changes):
        return site.entry(content=save({"attributions": noise(), "query_ids": site.ids} | changes))

    cases = [
        (site.entry(matrix=noise()[:, 1:].contiguous()), "have shape [40, 149]"),
        (site.entry(matrix=noise().T.contiguous()), "have shape [150, 40]"),
        (site.entry(matrix=nan), f"example 7 for query {site.ids[0]} is nan"),
        (site.entry(matrix=infinite), "is inf"),
        (site.entry(matrix=noise().half()), "not F16"),
        (tensors(query_ids=site.ids.flip(0)), "not the board's"),
        (tensors(attributions=noise()[:9], query_ids=site.ids[:9]), "have shape [9, 150]"),
        (tensors(score=torch.ones(1)), "attributions and query_ids alone"),
        (site.entry(part={"fingerprint": "a" * 64}), "another version of classes"),
        (site.entry(content=payload), "not a safetensors file"),
        (site.entry(content=b""), "not a safetensors file"),
        (good | {"entries/mine/classes.pkl": payload}, "classes.pkl does not belong"),
        (good | {"entries/mine/deep/run.py": b"print()"}, "run.py does not belong"),
        (site.entry(content=bytes(9 * QUERIES * ROWS)), "over the limit of 52,416"),
        (site.entry(method="x" * 40_000), "larger than the limit of 32 KiB"),
        (site.entry(score=1.0), "never claimed"),
        (site.entry(part={"score": 1.0}), "never claimed"),
        (good | {"scores.json": b"{}"}, "never claimed"),
        (good | {"entries/mine/scores.json": b"{}"}, "never claimed"),
        (site.entry(author="carol"), "unknown key 'author'"),
        (site.entry("theirs", perfect()), "belongs to carol"),
        ({"entries/theirs/classes.safetensors": b"\0"}, "belongs to carol"),
        (good | site.entry("theirs", perfect()), "only its own entry"),
        (site.entry("Theirs"), "belongs in entries/theirs"),
        (good | {"board.json": b"{}"}, "It changes board.json"),
        (site.entry("random (baseline)"), "own baselines"),
        (site.entry(part={"sha256": "0" * 64}), "not the file whose hash"),
        (site.entry(part={"seconds": -1}), "seconds"),
        (site.entry(hyperparameters={"a": float("nan")}), "finite"),
        (site.entry(attributions={}), "attributions"),
        ({entry: good[entry].replace(b'"classes"', b'"other"')}, "other is not on this board"),
        ({entry: good[entry].replace(b'"classes"', b'"../theirs/classes"')}, "ASCII letters"),
        ({entry: good[entry]}, "classes.safetensors is missing"),
        ({"entries/mine/classes.safetensors": b"\0"}, "has no entry.json"),
        (good | {entry: b"[" * 20_000}, "entry.json"),
        (good | {entry: b"\xff"}, "not JSON"),
    ]
    # Each from its own user, as the Hub client looks through a user's open pull requests.
    for number, (files, _) in enumerate(cases):
        site.propose(files, f"user{number}")
    verdicts = site.review()
    for verdict, (_, reason) in zip(verdicts, cases, strict=True):
        assert verdict.status == "refused", reason
        assert reason in verdict.reason
    assert (site.files(), site.board().to_dict()) == (before, shown)
    assert site.place().pulls() == []
    assert not ran.exists()


def test_a_pull_request_that_deletes_anothers_entry_is_refused(on_hub):
    on_hub.submit("theirs", user="carol")
    on_hub.review()
    repo, number = on_hub.place("bob"), on_hub.propose(on_hub.entry())
    push_to(repo, number, {}, delete=["entries/theirs/classes.safetensors"])
    assert "only its own entry" in on_hub.review()[0].reason
    assert list(on_hub.rows()) == ["theirs"]


def test_a_reason_reaches_the_submitter_as_text(on_hub):
    on_hub.propose({"[click](evil.example) @carol": b"x"})
    on_hub.review()
    author, text = comments(on_hub.place(), 1)[-1]
    assert author == "alice"
    assert r"\[click\](evil.example) \@carol" in text


def test_links_and_pipes_in_the_inbox_are_never_opened(in_folder, tmp_path):
    (tmp_path / "elsewhere").write_bytes(in_folder.entry()["entries/mine/classes.safetensors"])
    for make in (lambda path: path.symlink_to(tmp_path / "elsewhere"), os.mkfifo):
        number = in_folder.propose(in_folder.entry())
        path = Path(in_folder.location, f"inbox/{number}/entries/mine/classes.safetensors")
        path.unlink()
        make(path)
    assert ["special file" in verdict.reason for verdict in in_folder.review()] == [True, True]
    assert (tmp_path / "elsewhere").exists()


def test_in_a_folder_the_author_is_the_account_that_owns_the_pull_request(in_folder):
    if os.geteuid() != 0:
        pytest.skip("only root can give a folder to another account")
    board, umask = in_folder.board(), os.umask(0o077)
    try:
        first = board.submit("mine", attributions={"classes": (noise(), in_folder.ids)})
    finally:
        os.umask(umask)
    assert all(path.stat().st_mode & 0o004 for path in Path(first.url).rglob("*"))
    os.chown(first.url, 54321, -1)
    board.submit("mine", attributions={"classes": (perfect(), in_folder.ids)})
    assert "belongs to user 54321" in board.review()[1].reason


def test_a_folder_board_works_without_what_windows_lacks(in_folder, monkeypatch):
    def no_owner(path):
        raise NotImplementedError

    lacking = {name: value for name, value in vars(os).items() if name != "O_NONBLOCK"}
    monkeypatch.setattr(folder_place, "os", SimpleNamespace(**lacking))
    monkeypatch.setattr(Path, "owner", no_owner)
    in_folder.board().submit("mine", attributions={"classes": (perfect(), in_folder.ids)})
    assert [verdict.status for verdict in in_folder.review()] == ["accepted"]
    assert in_folder.rows()["mine"]["score"] == 1


def test_a_pull_request_changed_during_review_does_not_gain_the_score(site, monkeypatch):
    number = site.propose(site.entry(matrix=perfect()))
    reviewed = site.entry(matrix=perfect())["entries/mine/classes.safetensors"]
    once_scored(monkeypatch, lambda: site.push(number, site.entry()))
    site.review()
    on_board = Path(site.sealed).parent / "fetched"
    site.place().head().fetch("entries/mine/classes.safetensors", on_board)
    assert on_board.read_bytes() == reviewed
    assert site.rows()["mine"]["score"] == 1
    # The change is not lost either: it gets a score of its own.
    assert [verdict.status for verdict in site.review()] == ["accepted"]
    assert site.rows()["mine"]["score"] == pytest.approx(top_1(noise()))


def test_attributions_that_a_merge_changed_have_no_score(on_hub, monkeypatch, capsys):
    on_hub.submit("other")
    on_hub.propose(on_hub.entry(matrix=perfect()))
    on_hub.review()
    assert on_hub.rows()["mine"]["rank"] == 1
    for files in (on_hub.entry(), on_hub.entry("unreviewed")):
        api = on_hub.place().api
        api.merge_pull_request(on_hub.location, on_hub.propose(files), repo_type="dataset")
    assert list(on_hub.rows()) == ["other"]
    assert "entries/mine holds files that review did not put there" in capsys.readouterr().err
    on_hub.review()
    assert list(on_hub.rows()) == ["other"]
    on_hub.propose(on_hub.entry(matrix=noise(1)), "carol")
    assert "belongs to bob" in on_hub.review()[0].reason


def test_review_undoes_scores_that_were_edited(in_folder):
    in_folder.submit("mine")
    in_folder.review()
    path = Path(in_folder.location, "scores.json")
    honest = path.read_bytes()
    ledger = json.loads(honest)
    for row in ledger["benchmarks"]["classes"]["rows"]:
        row["score"] = 1.0
    in_folder.edit({"scores.json": json.dumps(ledger).encode()})
    in_folder.review()
    assert path.read_bytes() == honest


def test_a_reviewer_that_another_overtook_loses_and_repeats_nothing(site, monkeypatch, tmp_path):
    site.submit("first")

    def elsewhere():
        site.submit("second", user="carol")
        site.submit("first", attributions={"classes": (perfect(), site.ids)})
        monkeypatch.setenv("TDAHUB_HOME", str(tmp_path / "elsewhere"))
        assert len(site.review()) == 3

    once_scored(monkeypatch, elsewhere)
    assert site.review() == []
    assert {name: row["score"] == 1 for name, row in site.rows().items()} == {
        "first": True,
        "second": False,
    }
    assert site.board().to_dict()["entries"]["first"]["attempts"] == 2


def test_reviewers_at_the_same_time_accept_each_entry_once(site):
    for number in range(4):
        site.submit(f"entry{number}", attributions={"classes": (noise(number), site.ids)})
    with ThreadPoolExecutor(2) as pool:
        verdicts = [
            verdict for found in pool.map(lambda _: site.review(), "ab") for verdict in found
        ]
    assert {verdict.status for verdict in verdicts} == {"accepted"}
    entries = site.board().to_dict()["entries"]
    assert [entry["attempts"] for entry in entries.values()] == [1] * 4
    assert site.place().pulls() == []


def test_a_review_that_stopped_before_answering_is_finished_by_the_next(site, monkeypatch):
    site.submit("mine")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(type(site.place()), "close", lambda *_: _interrupt())
        site.review()
    files = site.files()
    assert [verdict.status for verdict in site.review()] == ["accepted"]
    assert (site.files(), site.place().pulls()) == (files, [])


def test_a_backlog_lands_in_few_commits_and_each_author_hears_their_own_score(on_hub, monkeypatch):
    monkeypatch.setattr(HubPlace, "files_a_commit", 6)
    on_hub.propose(on_hub.entry("a", perfect()))
    on_hub.propose(on_hub.entry("a", -perfect()))
    on_hub.propose(on_hub.entry("a"), "carol")
    for name in "bc":
        on_hub.propose(on_hub.entry(name))
    first, second, third, *_ = on_hub.review()
    assert ("classes: 1" in first.reason, "classes: 0" in second.reason) == (True, True)
    assert "belongs to bob" in third.reason
    assert list(on_hub.place().history().values())[:2] == ["Score #5", "Score #1, #2, #4"]
    assert on_hub.rows()["a"]["score"] == 0
    assert on_hub.board().to_dict()["entries"]["a"]["attempts"] == 2


def test_a_review_that_stopped_within_its_commit_is_finished_by_the_next(in_folder, monkeypatch):
    for name in "abc":
        in_folder.propose(in_folder.entry(name))
    write = folder_place._write
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(
            folder_place,
            "_write",
            lambda root, files: (write(root, dict(list(files.items())[:3])), _interrupt()),
        )
        in_folder.review()
    assert in_folder.rows() == {}
    assert [verdict.status for verdict in in_folder.review()] == ["accepted"] * 3
    assert list(in_folder.rows()) == ["a", "b", "c"]


def test_an_entry_that_cannot_be_written_holds_up_no_other(in_folder):
    for name in "abc":
        in_folder.propose(in_folder.entry(name))
    in_folder.edit({"entries/b": b"a file in the folder's place"})
    assert [each.status for each in in_folder.review()] == ["accepted", "postponed", "accepted"]
    assert list(in_folder.rows()) == ["a", "c"]


def test_a_draft_and_a_pull_request_withdrawn_during_review_are_left_alone(on_hub, monkeypatch):
    repo = on_hub.place("bob")
    draft = repo.api.create_pull_request(repo.id, "Not yet", repo_type="dataset").num
    push_to(repo, draft, on_hub.entry("draft"))
    on_hub.propose(on_hub.entry())
    once_scored(monkeypatch, lambda: repo.close(repo.pulls()[-1], "Sorry"))
    assert (on_hub.review(), on_hub.rows(), len(comments(repo, draft))) == ([], {}, 1)


def test_a_token_that_may_not_close_pull_requests_is_told_so_and_loses_nothing(on_hub):
    on_hub.propose(on_hub.entry())
    (verdict,) = on_hub.board("alice:files").review(on_hub.sealed)
    assert verdict.status == "postponed"
    assert "token that may interact with the repo's discussions" in verdict.reason
    assert [verdict.status for verdict in on_hub.review()] == ["accepted"]
    assert on_hub.board().to_dict()["entries"]["mine"]["attempts"] == 1


def _interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize("fault", PASSING_FAULTS[:2])
def test_a_failing_hub_makes_one_entry_and_one_answer(hub, on_hub, fault):
    on_hub.submit("mine")
    met = [inject(hub, f"POST .*/{step}", fault) for step in ("commit/", "status")]
    assert [verdict.status for verdict in on_hub.review()] == ["accepted"]
    assert all(met)
    assert on_hub.board().to_dict()["entries"]["mine"]["attempts"] == 1
    assert len(comments(on_hub.place(), 1)) == 2


def test_a_newer_format_waits_and_holds_up_nobody(in_folder):
    in_folder.propose(in_folder.entry(format_version=99))
    in_folder.submit("mine")
    assert [verdict.status for verdict in in_folder.review()] == ["postponed", "accepted"]
    in_folder.push(1, in_folder.entry(matrix=perfect()))
    assert "later pull request 2" in in_folder.review()[0].reason


def test_a_new_submission_replaces_the_whole_entry(site):
    both = {key: (noise(), site.ids) for key in ("classes", "lds")}
    site.submit("mine", attributions=both)
    site.review()
    site.submit("mine", method="The same file, and no LDS")
    site.review()
    assert (list(site.rows()), list(site.rows("lds"))) == (["mine"], [])
    assert "entries/mine/lds.safetensors" not in site.files()


def test_a_copy_is_marked_and_a_deleted_entry_leaves_no_gap(in_folder):
    in_folder.submit("z", attributions={"classes": (perfect(), in_folder.ids)})
    in_folder.submit("copy", attributions={"classes": (perfect(), in_folder.ids)}, user="carol")
    in_folder.submit("last")
    in_folder.submit("z", attributions={"classes": (perfect(), in_folder.ids)}, method="Reworded")
    in_folder.review()
    rows = in_folder.rows()
    assert [rows[name]["same_as"] for name in ("z", "copy", "last")] == [None, "z", None]
    shutil.rmtree(Path(in_folder.location, "entries/copy"))
    assert in_folder.rows()["last"]["rank"] == rows["last"]["rank"] - 1
    in_folder.submit("copy")
    assert in_folder.review()[0].status == "accepted"


def test_methods_that_tell_no_rows_apart_are_no_copies_of_each_other(in_folder):
    for name in ("first", "second"):
        in_folder.submit(name, attributions={"classes": (torch.ones(QUERIES, ROWS), in_folder.ids)})
    in_folder.review()
    marks = [(row["constant"], row["same_as"]) for row in in_folder.rows().values()]
    assert marks == [(True, None)] * 2


def test_baselines_and_ranks_are_those_of_a_comparison(in_folder):
    in_folder.submit("dot", GradDot)
    in_folder.review()
    rows = in_folder.board().show(baselines=True)["classes"]
    compared = built("classes").compare({"dot": GradDot}, max_eval_n=QUERIES)
    by_name = {row["name"].split()[0]: row for row in rows}
    assert {name: row["rank"] for name, row in by_name.items()} == compared.ranks
    for name, row in by_name.items():
        result = compared.results[name]
        assert (row["score"], row.get("arguments", {})) == (result["score"], result.expl_kwargs)


def test_without_the_sealed_truth_nothing_is_reviewed(on_hub, tmp_path):
    on_hub.submit("mine", GradDot)
    (tmp_path / f"{built('lds').seal}.safetensors").write_bytes(b"other truth")
    for sealed, reason in ((None, "--sealed"), (tmp_path, "does not match the hash")):
        with pytest.raises(IntegrityError, match=reason):
            on_hub.board().review(sealed)
    assert on_hub.rows("lds") == {}
    assert len(on_hub.place().pulls()) == 1


def test_only_the_owner_can_review(on_hub):
    on_hub.submit("mine")
    with pytest.raises(HubError, match="403"):
        on_hub.board("bob").review(on_hub.sealed)


def test_metrics_that_the_reviewer_registered_play_no_part(in_folder):
    @register_metric("class_detection")
    class Broken(QueryMetric):
        def compute(self, prediction, ground_truth):
            raise RuntimeError

    try:
        in_folder.submit("mine")
        assert in_folder.review()[0].status == "accepted"
    finally:
        unregister_metric(None, "Broken")


def test_a_cold_or_damaged_cache_gives_the_same_scores(in_folder, tmp_path):
    in_folder.submit("mine", GradDot)
    in_folder.review()
    files, cached = in_folder.files(), list((tmp_path / "home/reviews").iterdir())
    assert (tmp_path / "home/reviews").stat().st_mode & 0o077 == 0
    for path in cached[::2]:
        path.write_text("{")
    in_folder.review()
    assert cached
    assert in_folder.files() == files
