"""The folders that bergson and kronfluence wrote give the scores of the same method in tdahub.

bergson's are written by scripts/bergson_fixtures.py. Each has as many queries as training rows.
"""

import gc
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import TensorDataset
from typer.testing import CliRunner

from tdahub import Benchmark
from tdahub.benchmarks.evaluate.attribution_file import given_blocks
from tdahub.cli import app
from tdahub.errors import ConfigError, MetricError
from tdahub.explainers import GradDot
from tdahub.leaderboard import Leaderboard

BERGSON = Path(__file__).parents[1] / "fixtures" / "bergson"
ROWS = 12


def read(folder, negate=None, query_ids="eval_dataset", queries=ROWS):
    ids, shape = list(range(queries)), (queries, ROWS)
    [block] = given_blocks(folder, query_ids, ids, shape, [slice(None)], negate)
    return block


def is_close(found, expected, error=1e-4):
    return (found - expected).norm() < error * expected.norm()


def build(out, bank, queries=ROWS, **truth):
    model = BERGSON / "magic" / "retrained" / "base"
    rows = {"input": "text", "ignore": ["input_ids"]}
    card = {
        "id": "bank",
        "task": "linear_datamodeling",
        "task_args": {"truth": {"bank": str(bank), "credit": "bergson", **truth}},
        "model": {"name": "transformers", "args": {"pretrained": str(model), "head": "causal_lm"}},
        "train_dataset": rows | {"source": str(BERGSON / "train.jsonl")},
        "eval_dataset": rows | {"source": str(BERGSON / "queries.jsonl"), "limit": queries},
        "bench_save_dir": str(out),
    }
    return Benchmark.train(card, checkpoints=[model])


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    return build(tmp_path_factory.mktemp("out"), BERGSON / "magic")


@pytest.fixture
def copy(tmp_path):
    return Path(shutil.copytree(BERGSON, tmp_path / "bergson"))


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_bergsons_dot_products_are_grad_dots(bench):
    linear = [name for name, _ in bench.model.named_modules() if name.endswith("_proj")]
    explainer = GradDot(bench.model, bench.train_dataset, layers=linear)
    expected = explainer.explain(*bench._loaded.data.pool.take(torch.arange(ROWS)))
    assert not is_close(expected.T, expected, 0.5)
    assert is_close(read(BERGSON / "dot"), expected)
    assert is_close(read(BERGSON / "dot_bf16"), expected, 2e-2)
    assert read(BERGSON / "dot", query_ids=range(ROWS)[::-1]).equal(read(BERGSON / "dot").flip(0))


@pytest.mark.parametrize(("scores", "bank"), [("magic", "magic"), ("dot", "sliced")])
def test_a_bank_gives_the_lds_that_bergson_reported(scores, bank, tmp_path):
    """MAGIC's scores have the opposite sign to dot products, and two processes shared a bank."""
    result = build(tmp_path, BERGSON / bank).score(BERGSON / scores, query_ids="eval_dataset")
    falls = pd.concat(map(pd.read_csv, (BERGSON / bank).glob("validation*.csv")))
    by_query = falls.groupby("query")[["diff", "score_sum"]].corr("spearman")
    expected = by_query["diff"][:, "score_sum"][result.query_ids]
    assert result.per_query["score"].tolist() == pytest.approx(expected.tolist(), abs=1e-6)
    assert result["score"] > 0.3
    assert not any("correlate" in caveat for caveat in result.caveats)


def test_the_sign_is_the_recorded_one_or_is_asked_for(copy):
    scores = read(copy / "dot")
    with pytest.raises(MetricError, match="negate=True contradicts"):
        read(copy / "dot", negate=True)
    edit(copy / "dot" / "config.yaml", "higher_is_better: true", "higher_is_better: false")
    assert read(copy / "dot").equal(-scores)
    (copy / "dot" / "config.yaml").unlink()
    with pytest.raises(MetricError, match="does not record its sign"):
        read(copy / "dot")
    assert read(copy / "dot", negate=False).equal(scores)
    assert read(copy / "magic").equal(read(copy / "magic" / "scores"))


@pytest.mark.parametrize("ids", [None, "export"])
def test_the_order_of_the_queries_is_asked_for(ids):
    with pytest.raises(MetricError, match="Set query_ids .* to 'eval_dataset'"):
        read(BERGSON / "dot", query_ids=ids)


def _cut(path, size):
    path.write_bytes(path.read_bytes()[:size])


def _unwritten(folder):
    np.memmap(folder / "scores.bin", np.uint8, "r+").reshape(ROWS, -1)[7, -8:] = 0


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (_unwritten, "not finished: training row 7"),
        (lambda f: _cut(f / "scores.bin", 96), "scores.bin is damaged"),
        (lambda f: _cut(f / "info.json", 50), "is not JSON"),
        (lambda f: (f / "info.json").write_text("[]"), "damaged, or of an unknown version"),
        (lambda f: (f / "scores.bin").unlink(), "has neither"),
        (lambda f: np.save(f / "candidates.npy", [1]), "candidates"),
        (lambda f: edit(f / "info.json", 'tokens": false', 'tokens": true'), "attribute_tokens"),
        (lambda f: edit(f.parent / "config.yaml", "- magic:", "- trak:"), "TRAK's weights"),
    ],
)
def test_a_faulty_folder_of_bergson_is_refused(copy, damage, message):
    damage(copy / "magic" / "scores")
    with pytest.raises(MetricError, match=message):
        read(copy / "magic" / "scores")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: (f / "subsets.json").unlink(), "save_models"),
        (lambda f: (f / "summary_3_8.csv").unlink(), "not finished: summary_3_8.csv"),
        (lambda f: (f / "validation_3_8.csv").unlink(), "not finished subset 3"),
        (lambda f: _cut(f / "validation_3_8.csv", 900), "Cannot use .*sliced"),
        (lambda f: edit(f / "config.yaml", "weight: 0.0", "weight: 0.5"), "subset_weight"),
        (lambda f: edit(f / "subsets.json", "[[", "[[40, "), "subset 0 holds 40"),
    ],
)
def test_a_faulty_bank_is_refused(copy, damage, message):
    damage(copy / "sliced")
    with pytest.raises(ConfigError, match=message):
        build(copy / "out", copy / "sliced")


def test_a_bank_must_fit_its_card(tmp_path):
    with pytest.raises(ConfigError, match="each of the 10 rows .* but has 12"):
        build(tmp_path, BERGSON / "magic", queries=10)
    with pytest.raises(ConfigError, match="needs no negate"):
        build(tmp_path, BERGSON / "magic", negate=True)


def test_a_bundle_keeps_no_path_of_its_bank_but_sees_it_change(copy):
    path = build(copy / "out", copy / "sliced").path
    assert not any(b"sliced" in file.read_bytes() for file in path.glob("*.*"))
    assert build(copy / "out", copy / "sliced").path == path
    edit(copy / "sliced" / "validation_0_3.csv", ",-0.", ",-1.")
    with pytest.raises(ConfigError, match="the outcomes in .*sliced"):
        build(copy / "out", copy / "sliced")


def test_score_and_submit_take_a_folder_on_the_command_line(bench, copy):
    expected = bench.score(copy / "magic", query_ids="eval_dataset")["score"]
    (copy / "magic" / "config.yaml").unlink()
    told = ["--query-ids", "eval_dataset", "--negate"]
    run = CliRunner().invoke(app, ["score", str(bench.path), str(copy / "magic"), "--json", *told])
    assert json.loads(run.stdout)["values"]["score"] == expected
    Leaderboard.init(copy / "board", [bench])
    entry = ["--name", "magic", "--attributions", f"bank={copy / 'magic'}"]
    run = CliRunner().invoke(app, ["submit", str(copy / "board"), *entry, *told])
    assert f"bank: {expected:.3f} against" in run.stdout


@pytest.fixture
def analyzed(tmp_path):
    """Return what has kronfluence score a small classifier, and GradDot on the same."""
    library = pytest.importorskip("kronfluence")
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(5, 4), torch.nn.Tanh(), torch.nn.Linear(4, 3))
    train, queries = (TensorDataset(torch.randn(ROWS, 5), torch.arange(ROWS) % 3) for _ in "tq")
    explainer = GradDot(model, train, measurement="log_prob")
    expected = explainer.explain(*queries.tensors), explainer.self_influence()

    def analyze(sign=1, kind="pairwise", given=(), **arguments):
        class Task(library.Task):
            def compute_train_loss(self, batch, model, sample=False):
                return torch.nn.functional.cross_entropy(model(batch[0]), batch[1], reduction="sum")

            def compute_measurement(self, batch, model):
                return sign * self.compute_train_loss(batch, model)

        prepared = library.prepare_model(model, Task())
        analyzer = library.Analyzer("a", prepared, Task(), cpu=True, output_dir=str(tmp_path))
        analyzer.fit_all_factors("f", train, ROWS, factor_args=library.FactorArguments("identity"))
        rows = (queries, train, ROWS, ROWS) if kind == "pairwise" else (train, ROWS)
        compute = getattr(analyzer, f"compute_{kind}_scores")
        compute("s", "f", *rows, score_args=library.ScoreArguments(**arguments), **dict(given))
        return tmp_path / "a" / "scores_s"

    gc.freeze()  # It collects garbage at each step.
    yield analyze, *expected
    gc.unfreeze()


@pytest.mark.parametrize(
    ("sign", "arguments"),
    [(1, {}), (-1, {}), (1, {"compute_per_module_scores": True, "data_partitions": 2})],
)
def test_kronfluences_dot_products_are_grad_dots(analyzed, sign, arguments):
    analyze, expected, _ = analyzed
    folder = analyze(sign, **arguments)
    with pytest.raises(MetricError, match="does not record its sign"):
        read(folder)
    assert not is_close(expected.T, expected, 0.5)
    assert is_close(read(folder, negate=sign < 0), expected)


def test_kronfluences_self_influence_of_the_loss_needs_no_key(analyzed):
    analyze, _, expected = analyzed
    assert is_close(read(analyze(-1, "self"), query_ids=None, queries=1)[0], expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"given": {"train_indices": list(range(ROWS))[::-1]}}, "train_indices"),
        ({"given": {"target_data_partitions": [0]}, "data_partitions": 2}, "has not finished"),
        ({"aggregate_query_gradients": True}, "aggregate_query_gradients"),
    ],
)
def test_a_folder_of_kronfluence_without_every_score_is_refused(analyzed, arguments, message):
    with pytest.raises(MetricError, match=message):
        read(analyzed[0](**arguments), negate=False)
