import json
import shutil
from pathlib import Path

import pytest

from tdahub import Benchmark
from tdahub.errors import ConfigError, HubError, IntegrityError
from tdahub.explainers import GradDot
from tdahub.hub.repo import Repo
from tdahub.leaderboard import Leaderboard, creation, push_sealed
from tests.leaderboard.boards import CARD, QUERIES, built


@pytest.fixture
def other_version(tmp_path):
    card = {**CARD, "id": "classes", "task": "class_detection", "seed": 1}
    return Benchmark.train(card | {"bench_save_dir": tmp_path / "other"})


def test_a_board_keeps_its_version_when_the_benchmark_moves_on(on_hub, other_version):
    other_version.push_to_hub("alice/classes", token="alice")
    assert on_hub.board().benchmark("classes")[0].fingerprint == built("classes").fingerprint
    with pytest.raises(ConfigError, match="another version"):
        on_hub.submit("mine", attributions={"alice/classes": "a.npz"})
    with pytest.raises(ConfigError, match="given twice"):
        Leaderboard.init("alice/both", ["alice/classes@v1", "alice/classes@v2"], token="alice")
    with pytest.raises(ConfigError, match="local build"):
        Leaderboard.init("alice/local", [other_version], token="alice")
    with pytest.raises(ConfigError, match="already holds"):
        Leaderboard.init("alice/lds", ["alice/classes"], token="alice")


def test_init_again_changes_nothing_and_never_repins(in_folder, other_version):
    files, same = in_folder.files(), [built("lds"), built("classes")]
    Leaderboard.init(in_folder.location, same, max_eval_n=QUERIES)
    for benchmarks, count in ((same, QUERIES - 1), ([built("lds"), other_version], QUERIES)):
        with pytest.raises(ConfigError, match="already a board"):
            Leaderboard.init(in_folder.location, benchmarks, max_eval_n=count)
    assert in_folder.files() == files


def test_init_again_renews_what_describes_the_board_and_keeps_its_scores(in_folder, tmp_path):
    in_folder.submit("mine")
    in_folder.review()
    audited = Benchmark.load_pretrained(shutil.copytree(built("classes").path, tmp_path / "copy"))
    audit, before = audited.audit(["grad_dot"], max_eval_n=20, save=True), in_folder.rows()
    for said in ({"title": "Ours", "location": "/srv/board"}, {"install": "tdahub==0.1.0"}):
        Leaderboard.init(in_folder.location, [built("lds"), audited], max_eval_n=QUERIES, **said)
    shown = in_folder.board().to_dict()
    assert (shown["title"], shown["location"], in_folder.rows()) == ("Ours", "/srv/board", before)
    assert shown["benchmarks"]["classes"]["audit"] == {"passed": False, "reasons": [*audit.reasons]}
    assert "pip install tdahub==0.1.0" in in_folder.board().render().read_text()


def test_a_suites_name_stands_for_its_benchmarks(tmp_path, monkeypatch):
    suites = {"both": [str(built(name).path) for name in ("lds", "classes")]}
    monkeypatch.setattr("tdahub.config.builtin.builtin_suites", lambda: suites)
    board = Leaderboard.init(tmp_path / "board", "both", max_eval_n=QUERIES)
    assert list(board.submit("dot", GradDot, benchmarks=["both"]).scores) == ["lds", "classes"]


def test_init_refuses_a_used_folder_and_files_past_the_limit(tmp_path, monkeypatch):
    (tmp_path / "README.md").write_text("Mine")
    with pytest.raises(ConfigError, match="already holds README"):
        Leaderboard.init(tmp_path, built("classes"))
    with pytest.raises(NotADirectoryError, match="README.md"):
        Leaderboard.init(tmp_path / "README.md", built("classes"))
    monkeypatch.setattr(creation, "MAX_FILE_BYTES", 1000)
    with pytest.raises(ConfigError, match="Lower max_eval_n"):
        Leaderboard.init(tmp_path / "board", built("classes"))
    assert [path.name for path in tmp_path.iterdir()] == ["README.md"]


def test_a_swapped_bundle_scores_nothing(in_folder, other_version):
    in_folder.submit("mine")
    shutil.rmtree(copy := Path(in_folder.location, "benchmarks/classes"))
    shutil.copytree(other_version.path, copy)
    with pytest.raises(IntegrityError, match="differ in fingerprint"):
        in_folder.review()


def test_scores_are_not_shown_under_edited_pins(in_folder):
    in_folder.submit("mine")
    in_folder.board().review()  # which finds the sealed truth where the build put it
    board = json.loads(Path(in_folder.location, "board.json").read_text())
    board["benchmarks"][0]["seal"] = "a" * 64
    in_folder.edit({"board.json": json.dumps(board).encode()})
    with pytest.raises(IntegrityError, match="need a new board"):
        in_folder.board().show()
    in_folder.edit({"board.json": json.dumps(board | {"format_version": 99}).encode()})
    with pytest.raises(IntegrityError, match="Upgrade tdahub"):
        in_folder.board().show()


def test_sealed_truth_goes_to_a_private_repo_without_its_secret(on_hub):
    seal = built("lds").seal
    for _ in range(2):
        assert push_sealed(on_hub.sealed, "alice/sealed", token="alice") == [seal]
    repo = Repo("alice/sealed", "alice")
    assert set(repo.files(repo.resolve())) == {".gitattributes", f"{seal}.safetensors"}
    with pytest.raises(HubError, match="does not exist, or it is private"):
        Repo("alice/sealed", "bob").resolve()
    with pytest.raises(HubError, match="is public"):
        push_sealed(on_hub.sealed, "alice/lds", token="alice")
    with pytest.raises(ConfigError, match="holds no sealed truth"):
        push_sealed(built("lds").path, "alice/sealed", token="alice")
    on_hub.submit("mine", GradDot)
    on_hub.board().review("alice/sealed")
    bench, queries = on_hub.board().benchmark("lds")
    assert on_hub.rows("lds")["mine"]["public_score"] is not None
    with pytest.raises(IntegrityError, match="does not hold the sealed truth"):
        bench.sealed_truth(queries)


def test_sealed_truth_that_anyone_can_read_is_refused(on_hub):
    name, leak = f"{built('lds').seal}.safetensors", Repo("alice/leak", "alice")
    leak.prepare()
    leak.commit({name: Path(on_hub.sealed, name)}, "Oops", parent=leak.resolve())
    with pytest.raises(HubError, match="anyone can fit"):
        on_hub.board().review("alice/leak")


def test_a_score_of_which_less_is_better_cannot_be_ranked_upside_down(tmp_path, monkeypatch):
    monkeypatch.setattr("tdahub.metrics.TopKPrecision.higher_is_better", False)
    with pytest.raises(ConfigError, match="on classes lower is better"):
        Leaderboard.init(tmp_path / "board", [built("classes")])
