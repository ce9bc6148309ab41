"""Attributions as people hold and save them score as the plain matrix does."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from tdahub import Explainer
from tdahub.benchmarks.evaluate.attribution_file import given_blocks
from tdahub.errors import MetricError

IDS = [7, 2, 11, 5]
MATRIX = np.random.default_rng(0).normal(size=(4, 12))
FRAME = pd.DataFrame(MATRIX, index=IDS)
SHUFFLED = FRAME.sample(frac=1, random_state=1).sample(frac=1, axis=1, random_state=0)
SERIES = pd.Series(MATRIX[0]).sort_values()


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(given, wanted=IDS, query_ids=None):
    [block] = given_blocks(given, query_ids, wanted, (len(wanted), 12), [slice(0, len(wanted))])
    return block.tolist()


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.npy", lambda f: np.save(f, MATRIX)),
        ("a.npy", lambda f: np.save(f, np.asfortranarray(MATRIX.astype(">f8")))),
        ("a.npz", lambda f: np.savez(f, MATRIX)),
        ("a.npz", lambda f: np.savez(f, MATRIX[::-1], query_ids=IDS[::-1])),
        ("a.pt", lambda f: torch.save(torch.tensor(MATRIX, requires_grad=True), f)),
        ("a.pt", lambda f: torch.save(list(torch.tensor(MATRIX)), f)),
        (
            "a.pt",
            lambda f: torch.save({"s": torch.tensor(MATRIX).flip(0), "query_ids": IDS[::-1]}, f),
        ),
        ("a.csv", lambda f: np.savetxt(f, MATRIX, delimiter=",")),
        ("a.csv", lambda f: np.savetxt(f, MATRIX, header="scores")),
        ("a.csv", lambda f: pd.DataFrame(MATRIX).to_csv(f)),
        ("a.csv", lambda f: FRAME.to_csv(f, index=False)),
        ("a.csv", lambda f: FRAME[SHUFFLED.columns].to_csv(f, index=False)),
        ("a.csv", lambda f: FRAME.sort_index().to_csv(f, header=False)),
        ("a.csv", SHUFFLED.to_csv),
        ("a.csv", lambda f: SHUFFLED.to_csv(f, sep=";", decimal=",", encoding="utf-8-sig")),
        (
            "a.tsv",
            lambda f: SHUFFLED.assign(query_id=SHUFFLED.index).to_csv(f, sep="\t", index=False),
        ),
    ],
)
def test_a_file_gives_the_matrix_to_the_last_digit(name, write):
    write(name)
    assert read(name) == MATRIX.tolist()


@pytest.mark.parametrize(
    "frame",
    [
        SHUFFLED,
        SHUFFLED.astype("Float64"),
        SHUFFLED.rename(index=str),
        SHUFFLED.reset_index(names="query_id"),
        SHUFFLED.rename(columns=lambda n: f"V{n + 1}"),
        FRAME.add_prefix("train_").sort_index(axis=1),
    ],
)
def test_a_frame_is_matched_by_its_labels(frame):
    assert read(frame) == MATRIX.tolist()


def test_labels_that_say_nothing_are_taken_by_position_with_a_notice(capsys):
    assert read(pd.DataFrame(MATRIX, columns=list("zyxwvutsrqpo"))) == MATRIX.tolist()
    said = capsys.readouterr().err
    assert "order of the training set" in said
    assert "order of the queries" in said


def test_an_index_that_may_be_ids_or_places_is_refused_until_that_is_said():
    frame, wanted = pd.DataFrame(MATRIX), [2, 0, 3, 1]
    with pytest.raises(MetricError, match="their query ids or just their places"):
        read(frame, wanted)
    assert read(frame.rename_axis("query_id"), wanted) == MATRIX[wanted].tolist()
    assert read(frame, wanted, query_ids=wanted) == MATRIX.tolist()


def test_ids_that_are_passed_overrule_an_index_unless_it_has_them_in_another_order():
    for index in ([0, 1, 0, 1], ["q7", "q2", "q11", "q5"], [3, 0, 2, 1]):
        assert read(pd.DataFrame(MATRIX, index=index), query_ids=IDS) == MATRIX.tolist()
    with pytest.raises(MetricError, match="query_ids differ"):
        read(FRAME.sort_index(), query_ids=IDS)


def test_a_first_row_of_ranks_is_no_header():
    np.savetxt("a.csv", MATRIX.argsort(1), delimiter=",", fmt="%d")
    assert read("a.csv") == MATRIX.argsort(1).tolist()


@pytest.mark.parametrize(
    "write",
    [
        SERIES.to_csv,
        lambda f: SERIES.to_csv(f, header=False),
        lambda f: SERIES.sort_index().to_csv(f, index=False),
        lambda f: np.savetxt(f, MATRIX[0]),
        lambda f: np.savetxt(f, MATRIX[:1], delimiter=","),
    ],
)
def test_self_influence_may_be_saved_as_a_column_or_a_row(write):
    write("a.csv")
    assert read("a.csv", [0]) == read(SERIES, [0]) == MATRIX[:1].tolist()


def test_row_numbers_after_the_self_influence_are_not_scored_in_its_place():
    SERIES.reset_index().iloc[:, ::-1].to_csv("a.csv", index=False)
    with pytest.raises(MetricError, match="the first holds no ids"):
        read("a.csv", [0])


class LeavesAFile:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("a.pt", lambda f: torch.save(LeavesAFile(), f), "only tensors"),
        ("a.pt", lambda f: Path(f).write_text("hello"), "torch.save"),
        ("a.npy", lambda f: np.save(f, np.array([LeavesAFile()])), "Cannot read"),
        ("a.npz", lambda f: np.savez(f, MATRIX, IDS), "holds arr_0, arr_1"),
        ("a.csv", lambda f: Path(f).write_text("\n"), "empty"),
        ("a.csv", FRAME.mask(FRAME > 1).to_csv, "Cannot read"),
        ("a.csv", lambda f: FRAME[1:].to_csv(f, index=False), r"have shape \[3, 12\]"),
        ("a.csv", FRAME.T.to_csv, "shape"),
        ("a.csv", FRAME.rename(index={7: 8}).to_csv, "such as query 7"),
    ],
)
def test_a_doubtful_file_is_refused_and_runs_no_code(name, write, message):
    write(name)
    with pytest.raises(MetricError, match=message):
        read(name)
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    "form",
    [
        lambda values: pd.DataFrame(values.numpy()).iloc[:, ::-1],
        lambda values: list(values.requires_grad_()),
        torch.Tensor.tolist,
    ],
)
def test_mislabeling_takes_from_explain_what_other_tasks_take(digits, form):
    bench = digits("mislabeling_detection")
    weights = torch.randn(len(bench.train_dataset), generator=torch.Generator().manual_seed(0))

    class Rows(Explainer):
        query_block_size = 600

        def explain(self, test_data, targets):
            return form(weights.repeat(len(targets), 1))

    assert bench.evaluate(Rows)["score"] == bench.score(weights)["score"]


@pytest.mark.parametrize(
    "form",
    [
        lambda values: pd.Series(values.numpy()).sort_values(),
        lambda values: pd.DataFrame({"self": values.numpy()}).sort_values("self"),
        lambda values: list(values.requires_grad_()),
    ],
)
def test_self_influence_may_be_a_series_a_frame_or_a_list(digits, form):
    bench = digits("mislabeling_detection")
    weights = torch.randn(len(bench.train_dataset), generator=torch.Generator().manual_seed(0))

    class Own(Explainer):
        explain = pytest.fail

        def self_influence(self, batch_size):
            return form(weights.clone())

    expected = bench.score(weights)["score"]
    assert bench.evaluate(Own)["score"] == bench.score(form(weights))["score"] == expected


def test_shuffled_labels_that_are_no_places_in_the_training_set_are_refused():
    with pytest.raises(MetricError, match="are not in order"):
        read(FRAME.set_axis(range(120, 0, -10), axis=1))
