"""The task of the docs, as another package would install it."""

import sys

import pytest
import torch

from tdahub import Benchmark, BenchmarkResult, Comparison
from tdahub.benchmarks import Task, register_task
from tdahub.benchmarks.core import registry
from tdahub.benchmarks.downstream_eval import ClassDetection
from tdahub.errors import ConfigError, IntegrityError
from tdahub.explainers import GradDot, InputSimilarity
from tdahub.leaderboard import Leaderboard
from tdahub.metrics import available_metrics, unregister_metric
from tdahub.testing import local_hub
from tests.test_docs import BLOCK, ROOT

TASK = "leak_detection"
SOURCE = BLOCK.search((ROOT / "docs/reference/extending.md").read_text())[2]


def forget():
    """Be a process that has not imported the package."""
    sys.modules.pop(TASK, None)
    registry.TASK_CLASSES.items.pop(TASK, None)
    for name in available_metrics(TASK):
        unregister_metric(TASK, name)


@pytest.fixture
def install(tmp_path, monkeypatch):
    info = tmp_path / "site" / "leaks-1.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Name: leaks\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[tdahub.tasks]\n{TASK} = {TASK}\n")
    monkeypatch.syspath_prepend(info.parent)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(source=SOURCE):
        forget()
        (info.parent / f"{TASK}.py").write_text(source)

    write()
    yield write
    forget()


def test_a_task_from_another_package_builds_publishes_loads_and_joins_a_board(install, make_card):
    with local_hub(), pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_TOKEN", "alice")
        built = Benchmark.train_and_push_to_hub(make_card(task=TASK), repo_id="alice/leaks")
        install()
        bench = Benchmark.load_pretrained("alice/leaks")
        board = Leaderboard.init("alice/board", ["alice/leaks"])
        board.submit("dot", GradDot)
        install()
        assert [verdict.status for verdict in board.review()] == ["accepted"]
        scores = {row["name"]: row["score"] for row in board.show(baselines=True)["small"]}
    assert (type(bench), bench.fingerprint) == (Benchmark, built.fingerprint)
    assert len(bench.train_dataset.transform_indices) == 50
    # A copy is the nearest row of all.
    assert bench.evaluate(InputSimilarity)["score"] == scores["input_similarity (baseline)"] == 1
    assert scores["dot"] == pytest.approx(bench.evaluate(GradDot)["score"])
    with pytest.raises(ConfigError, match="ClassDetection does not serve. Use Benchmark."):
        ClassDetection.load_pretrained(bench.path)


def test_its_choices_follow_from_the_seed_of_the_card(install, make_card):
    def planted(**changes):
        torch.seed()
        return Benchmark.train(make_card(task=TASK, **changes)).train_dataset.transform_indices

    assert planted(id="a") == planted(id="b") != planted(id="c", seed=1)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('held_out.inputs[truth["leaked"]]', 'held_out.inputs[truth["leaked"]].flip(-1)'),
        ('held_out.labels[truth["leaked"]]', "0"),
    ],
)
def test_a_task_that_now_plants_other_data_is_refused(install, make_card, old, new):
    path = Benchmark.train(make_card(task=TASK)).path
    install(SOURCE.replace(old, new))
    with pytest.raises(IntegrityError, match="does not plant the data that small was built on"):
        Benchmark.load_pretrained(path)


def test_without_the_package_results_still_show_and_the_bundle_says_what_it_needs(
    install, make_card, tmp_path
):
    bench = Benchmark.train(make_card(task=TASK))
    bench.evaluate(InputSimilarity).to_json(tmp_path / "result.json")
    forget()
    (tmp_path / "site/leaks-1.dist-info/entry_points.txt").unlink()
    result = BenchmarkResult.from_json(tmp_path / "result.json")
    assert "1.000" in Comparison({"near": result}).to_markdown()
    with pytest.raises(ConfigError, match=f"'{TASK}' is not registered.* install or import"):
        Benchmark.load_pretrained(bench.path)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("import torch", "import missing", "plugin leak_detection .* failed to load: No module"),
        ('labels[truth["leaked"]]', 'labels[truth["leaked"]]; return tables', "in place"),
        ("@register_task", "", "registers no task with the name 'leak_detection'"),
        ('"leaked": torch', '"logits": torch', "returns 'logits', a key of tdahub's own"),
        ('"planted": torch', '"count": 3, "planted": torch', "must return a dict of tensors"),
        ('built.truth["leaked"])', 'built.truth["leaked"]).long()', r"a bool tensor \[200\]"),
    ],
)
def test_a_faulty_task_is_told_what_is_wrong(install, make_card, old, new, message):
    install(SOURCE.replace(old, new))
    with pytest.raises(ConfigError, match=message):
        Benchmark.train(make_card(task=TASK))


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"name": "mrr", "summary": "Mine."}, "'mrr' is taken"),
        ({"name": "My task", "summary": "Mine."}, "needs a `name` in lower case"),
        ({"name": "mine"}, "needs a `summary`"),
    ],
)
def test_a_task_needs_a_free_name_and_a_summary(members, message):
    with pytest.raises(ConfigError, match=message):
        register_task(type("Mine", (Task,), members))


def test_a_subclass_of_a_benchmark_is_scored_on_its_own_queries_and_truth(digits):
    class Inverted(ClassDetection):
        def queries(self, *arguments, **options):
            return super().queries(*arguments, **options)[:7]

        def ground_truth(self, queries):
            truth = super().ground_truth(queries)
            return type(truth)(~truth.relevant)

    plain = digits("class_detection")
    result = Inverted.load_pretrained(plain.path).evaluate(InputSimilarity)
    assert result.n_queries == 7
    assert result["score"] == pytest.approx(
        1 - plain.evaluate(InputSimilarity, max_eval_n=7)["score"]
    )
