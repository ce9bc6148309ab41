import shlex

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from tdahub import Benchmark
from tdahub.benchmarks.publication import _files_for
from tdahub.errors import ConfigError, ExplainerError, IntegrityError, MetricError
from tdahub.explainers import EKFAC, GradDot, Random, SameLabel
from tdahub.leaderboard import Leaderboard
from tests.leaderboard.boards import CARD, QUERIES, ROWS, built, noise


class Refuses(SameLabel):
    def explain(self, test_data, targets):
        raise ExplainerError("Not for this model.")


def stored(site, name="mine", bench_id="classes"):
    return load_file(f"{site.location}/entries/{name}/{bench_id}.safetensors")["attributions"]


def test_rows_are_matched_by_their_query_ids(in_folder, tmp_path):
    everyone = built("classes").queries(None).ids
    matrix = torch.randn(len(everyone), ROWS, generator=torch.Generator().manual_seed(0))
    np.savez(tmp_path / "a.npz", attributions=matrix.flip(0), query_ids=everyone.flip(0))
    in_folder.submit("mine", attributions={built("classes").path: tmp_path / "a.npz"})
    in_folder.review()
    assert len(everyone) > QUERIES
    assert torch.equal(stored(in_folder), matrix[:QUERIES])


@pytest.mark.parametrize(
    ("matrix", "dtype"),
    [
        (1 + 1e-12 * noise().double(), torch.float64),  # float32 would make it all one tie
        (1e300 * noise().double(), torch.float64),
        (2**40 + noise().argsort(1), torch.float64),
        (noise().double(), torch.float32),
        (noise().bfloat16(), torch.float32),
    ],
)
def test_storing_changes_no_value_and_no_score(in_folder, matrix, dtype):
    ids = in_folder.ids
    in_folder.submit("mine", attributions=dict.fromkeys(["classes", "lds"], (matrix, ids)))
    in_folder.review()
    assert stored(in_folder).dtype == dtype
    assert torch.equal(stored(in_folder).double(), matrix.double())
    for name, key in (("classes", "score"), ("lds", "public_score")):
        assert in_folder.rows(name)["mine"][key] == built(name).score(matrix, QUERIES)["score"]


def test_a_file_without_ids_is_taken_in_the_boards_order_with_a_notice(in_folder, tmp_path, capsys):
    np.save(tmp_path / "a.npy", noise())
    receipt = in_folder.board().submit("mine", attributions={"classes": tmp_path / "a.npy"})
    assert receipt.scores == {"classes": built("classes").score(noise(), QUERIES)["score"]}
    assert "in the order of the queries" in capsys.readouterr().err


def test_a_bad_entry_opens_no_pull_request(in_folder, tmp_path):
    ids, good = in_folder.ids, {"classes": (noise(), in_folder.ids)}
    in_folder.submit("theirs", user="carol")
    in_folder.submit("mine")
    in_folder.review()
    np.savez(tmp_path / "objects.npz", attributions=np.array([{}]), query_ids=ids)
    other = Benchmark.train(
        {**CARD, "id": "classes", "task": "class_detection", "seed": 1, "bench_save_dir": tmp_path}
    )
    for error, reason, options in [
        (MetricError, r"\[40, 149\]", {"attributions": {"classes": (noise()[:, 1:], ids)}}),
        (MetricError, "is nan", {"attributions": {"classes": (noise() * torch.nan, ids)}}),
        (MetricError, "1 of the 40", {"attributions": {"classes": (noise()[1:], ids[1:])}}),
        (MetricError, "Python objects", {"attributions": {"classes": tmp_path / "objects.npz"}}),
        (ConfigError, "another version", {"attributions": {other.path: (noise(), ids)}}),
        (ConfigError, "Did you mean 'classes'", {"attributions": {"clases": (noise(), ids)}}),
        (ConfigError, "same benchmark", {"attributions": good | {built("classes").path: None}}),
        (ConfigError, "either an explainer", {"attributions": {}}),
        (ConfigError, "over the limit", {"hyperparameters": {"a": "x" * 40_000}}),
        (ConfigError, "plain JSON", {"hyperparameters": {"a": object()}}),
        (ConfigError, "seconds", {"seconds": float("nan")}),
        (ConfigError, "invisible", {"name": "theirs\u200b"}),
        (ConfigError, "name", {"name": " "}),
        (ConfigError, "already on the board", {"name": "mine"}),
        (IntegrityError, "belongs to carol", {"name": "THEIRS"}),
        (IntegrityError, "belongs to carol", {"name": "ｔheirs"}),
        (IntegrityError, "too like your entry", {"name": "Mine"}),
    ]:
        with pytest.raises(error, match=reason):
            in_folder.submit(**{"name": "new", **options})
    with pytest.raises(ExplainerError, match="Not for this model"):
        in_folder.submit("new", Refuses)
    assert in_folder.place().pulls() == []


def test_any_printable_name_gets_a_folder_of_its_own(in_folder):
    names = ["EKFAC", "EKFAC+", "../../EKFAC", "影響関数", "影響", "a.git", "x" * 80]
    for name in names:
        in_folder.submit(name)
    in_folder.review()
    assert set(in_folder.rows()) == set(names)


def test_an_explainers_description_is_measured_unless_given(in_folder):
    in_folder.submit("mine", Random, {"seed": 3}, hardware="An abacus", seconds={"lds": 7})
    in_folder.review()
    said = in_folder.board().to_dict()["entries"]["mine"]["self_reported"]
    assert said["method"].endswith(".Random")
    assert (said["hyperparameters"], said["hardware"]) == ({"seed": 3}, "An abacus")
    assert (said["versions"]["torch"], said["models_trained"]) == (torch.__version__, 0)
    assert said["attributions"]["lds"]["seconds"] == 7
    assert 0 <= said["attributions"]["classes"]["seconds"] < 7


class Thin(EKFAC):
    def __init__(self, model, train_dataset, *, rank=2, note="mine", **more):
        super().__init__(model, train_dataset, rank=rank, **more)


def test_an_entry_records_the_defaults_in_force_and_the_split_of_its_cost(in_folder):
    in_folder.submit("mine", Thin, {"damping": 2}, seed=5, benchmarks="classes")
    in_folder.review()
    values = in_folder.board().to_dict()["entries"]["mine"]["self_reported"]["hyperparameters"]
    expected = {"damping": 2, "temperature": 1, "rank": 2, "note": "mine", "seed": 5}
    assert {key: values[key] for key in expected} == expected
    assert not values.keys() & {"measurement", "checkpoints"}  # the benchmark's, not the defaults
    row = in_folder.rows()["mine"]
    assert 0 < row["setup_seconds"] < row["seconds"]
    assert row["setup_seconds"] + QUERIES * row["query_seconds"] == pytest.approx(row["seconds"])


def test_every_kind_of_task_scores_as_evaluate_does(digits, tmp_path):
    tasks = ["mislabeling_detection", "model_randomization", "top_k_cardinality"]
    board = Leaderboard.init(tmp_path / "board", map(digits, tasks), max_eval_n=20)
    board.submit("dot", GradDot)
    assert len(board.submit("labels", Random).scores) == 3
    board.review()
    for task in tasks:
        [row] = [row for row in board.show()[f"digits_{task}"] if row["name"] == "dot"]
        result = digits(task).evaluate(GradDot, max_eval_n=20)
        assert (row["score"], row["ci"] and tuple(row["ci"])) == (
            result["score"],
            result.ci["score"],
        )
        assert (row["rank"] is not None) == result.ranked
    assert board.to_dict()["overall"] is None  # Only one of them is ranked.


def test_a_failure_on_a_later_benchmark_keeps_the_finished_attributions(in_folder, capsys):
    made = []

    class BreaksLater(GradDot):
        def explain(self, test_data, targets):
            made.append(super().explain(test_data, targets))
            return made[-1] if len(made) <= 2 else made[-1] * torch.nan  # a warm-up comes first

    with pytest.raises(MetricError, match="nan"):
        in_folder.submit("mine", BreaksLater)
    option = capsys.readouterr().err.split("--attributions ")[1].splitlines()[0]
    bench_id, path = shlex.split(option)[0].split("=", 1)
    in_folder.submit("mine", attributions={bench_id: path})
    in_folder.review()
    assert torch.equal(stored(in_folder, bench_id=bench_id), made[1])


def test_a_board_needs_no_code_for_a_users_own_architecture(make_card, tmp_path):
    def model():
        return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 10))

    bench = Benchmark.train(make_card(model={"name": "mine"}), model=model)
    board, ids = Leaderboard.init(tmp_path / "board", [bench]), bench.queries().ids
    matrix = torch.randn(len(ids), 300, generator=torch.Generator().manual_seed(0))
    board.submit("noise", attributions={"small": (matrix, ids)})
    assert [verdict.status for verdict in board.review()] == ["accepted"]
    scores = {row["name"]: row["score"] for row in board.show(baselines=True)["small"]}
    assert scores["noise"] == pytest.approx(bench.score(matrix)["score"])
    assert scores["same_label (baseline)"] == 1
    receipt = board.submit("dot", GradDot, model=model)
    assert receipt.scores["small"] == pytest.approx(bench.evaluate(GradDot)["score"])
    assert isinstance(board.benchmark("small", model=model)[0].model, torch.nn.Sequential)
    readme = _files_for(bench._loaded.bundle, "alice/mine")["README.md"].decode()
    assert 'load_pretrained("alice/mine", model=make_model)\n' in readme
