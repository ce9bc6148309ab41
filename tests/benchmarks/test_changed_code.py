"""An edit between two runs never gives the earlier score or bundle in silence."""

import csv
import io
import json
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch

from tdahub import Benchmark, BenchmarkResult, Comparison, pin_code
from tdahub.benchmarks import comparison_table
from tdahub.benchmarks.core import registry as task_registry
from tdahub.errors import CacheError, ConfigError, IntegrityError
from tdahub.explainers import GradDot, SameLabel
from tdahub.hub.repo import Repo
from tdahub.leaderboard import Leaderboard, scorekeeper
from tests.fixtures.runs import QUERIES, Pinned, Recipe, own_objects, scaled
from tests.hub.faults import hub  # noqa: F401
from tests.metrics.own_registry import own_registry  # noqa: F401
from tests.store.cells import run_cell

pytestmark = pytest.mark.filterwarnings("error:The entry", "error:.*cannot be (pickled|checked)")

FIXTURES = Path(__file__).parents[1] / "fixtures"
EXPLAINER = """
import tdahub
class Mine(tdahub.Explainer):
    def explain(self, test_data, targets):
        rows = torch.stack([inputs for inputs, _ in self.train_dataset])
        return torch.as_tensor(similarity(test_data.flatten(1), rows.flatten(1)))
"""
# A cell that defines the explainer's similarity, and two things that may stand for its @@.
EDITS = {
    "import_as": (
        "from sklearn.metrics.pairwise import @@ as similarity",
        "linear_kernel",
        "laplacian_kernel",
    ),
    "written_dict": (
        "STATE = {'sign': @@}\n"
        "def similarity(a, b):\n STATE['rows'] = len(a)\n return STATE['sign'] * a @ b.T",
        "1",
        "-1",
    ),
    "partial": (
        "distance = partial(torch.cdist, p=@@)\ndef similarity(a, b): return -distance(a, b)",
        "1",
        "4",
    ),
    "estimator": (
        "from sklearn.decomposition import PCA\npca = PCA(@@, svd_solver='full')\n"
        "def similarity(a, b): return pca.fit(b).transform(a) @ pca.transform(b).T",
        "2",
        "30",
    ),
}


@pytest.fixture(autouse=True)
def _own_tasks(monkeypatch):
    monkeypatch.setattr(task_registry.TASK_CLASSES, "items", dict(task_registry.TASK_CLASSES.items))


@pytest.fixture(scope="module")
def bench():
    return Benchmark.load_pretrained(FIXTURES / "v1/bundles/classes")


def mine(cell, choice=""):
    return run_cell(cell.replace("@@", choice) + EXPLAINER)["Mine"]


def with_caveat(words, call, *arguments, **options):
    with pytest.warns(UserWarning, match=words):
        result = call(*arguments, **options)
    (caveat,) = result.caveats
    assert words in caveat
    return result


@pytest.mark.parametrize("name", EDITS)
def test_an_edited_explainer_is_flagged_when_read_and_computed_anew(tmp_path, capsys, name):
    cell, before, after = EDITS[name]
    bench = Benchmark.load_pretrained(FIXTURES / "v1/bundles/lds")  # whose score any change moves
    read = partial(bench.evaluate, cache_dir=tmp_path, use_cached_expl=True)
    old = bench.evaluate(first := mine(cell, before), cache_dir=tmp_path)
    for same in (first, mine("# A comment\n" + cell, before)):
        Benchmark.explain(bench, same, cache_dir=tmp_path)
        assert "is cached already" in capsys.readouterr().err
        assert read(same).caveats == []

    edited = mine(cell, after)
    assert with_caveat("code has changed", read, edited)["score"] == old["score"]
    Benchmark.explain(bench, edited, cache_dir=tmp_path)
    direct = bench.evaluate(edited)
    assert read(edited)["score"] == direct["score"] != old["score"]


def test_a_caveat_is_in_the_json_and_in_every_table(bench, tmp_path):
    cell, before, after = EDITS["partial"]
    fresh = bench.evaluate(mine(cell, before), cache_dir=tmp_path)
    cached = {"cache_dir": tmp_path, "use_cached_expl": True}
    stale = with_caveat("code has changed", bench.evaluate, mine(cell, after), **cached)
    (caveat,) = json.loads(stale.to_json())["caveats"]
    assert caveat in repr(stale)
    flagged = Comparison({"mine": BenchmarkResult.from_dict(stale.to_dict())})
    clean = Comparison({"mine": fresh})
    for comparisons in ([flagged], [flagged, clean]):
        for form, mark in {"text": "‡", "markdown": "‡", "html": "‡", "latex": r"\ddag"}.items():
            text = " ".join(comparison_table(comparisons, form).split())
            assert f"mine {mark}" in text
            assert caveat in text
            assert mark not in comparison_table([clean], form)
    rows = csv.DictReader(io.StringIO(comparison_table([flagged, clean], "csv")))
    assert [row["caveats"] for row in rows] == [caveat, ""]


def test_code_that_cannot_be_read_is_flagged_until_it_is_pinned(bench, tmp_path):
    cell = "import threading\nlock = threading.Lock()\ndef similarity(a, b): return lock and @@"
    read = partial(bench.evaluate, cache_dir=tmp_path, use_cached_expl=True)
    bench.evaluate(mine(cell, "a @ b.T"), cache_dir=tmp_path)
    with_caveat("cannot be checked in full", read, mine(cell, "a @ b.T"))
    bench.evaluate(pin_code(version=1)(mine(cell, "a @ b.T")), cache_dir=tmp_path)
    assert read(pin_code(version=1)(mine(cell, "(b @ a.T).T"))).caveats == []
    with_caveat("code has changed", read, pin_code(version=2)(mine(cell, "a @ b.T")))


def test_an_argument_that_the_explainer_fits_keeps_its_entry(bench, tmp_path):
    class Fitting(SameLabel):
        def __init__(self, model, train_dataset, scaler):
            super().__init__(model, train_dataset)
            scaler.fit([[0.0], [1.0]])

    scaler = run_cell("from sklearn.preprocessing import StandardScaler")["StandardScaler"]
    run = {"cache_dir": tmp_path, "repeats": 2}
    bench.evaluate(Fitting, fitted := {"scaler": scaler()}, **run)
    for arguments in (fitted, {"scaler": scaler()}):
        assert bench.evaluate(Fitting, arguments, use_cached_expl=True, **run).caveats == []


CENTRED = """
import os
def similarity(a, b):
    if len(a) == int(os.environ.get("STOP_AT", 0)):
        raise KeyboardInterrupt
    return (a - a.mean(0)) @ b.T
"""


def test_an_entry_of_another_batch_size_is_flagged(bench, tmp_path):
    run = partial(bench.evaluate, mine(CENTRED), max_eval_n=QUERIES)
    read = partial(run, cache_dir=tmp_path, use_cached_expl=True)
    small = run(batch_size=1, cache_dir=tmp_path)
    assert read(batch_size=1).caveats == []
    stale = with_caveat("in batches of 1, and this run has 8", read)
    assert stale["score"] == small["score"] != run(cache_dir=tmp_path)["score"]
    assert read(batch_size=QUERIES + 1).caveats == []  # one batch holds all, either way


@pytest.mark.parametrize("task", ["class_detection", "mislabeling_detection"])
def test_a_batch_size_that_the_explainer_ignores_makes_no_caveat(digits, tmp_path, task):
    run = partial(digits(task).evaluate, GradDot, max_eval_n=20, cache_dir=tmp_path)
    run(batch_size=3)
    assert run(use_cached_expl=True).caveats == []


def test_a_pass_that_resumed_at_another_batch_size_stays_flagged(bench, tmp_path, monkeypatch):
    run = partial(bench.evaluate, mine(CENTRED), max_eval_n=QUERIES, cache_dir=tmp_path)
    monkeypatch.setenv("STOP_AT", "2")
    with pytest.raises(KeyboardInterrupt):
        run(batch_size=3)
    with_caveat("in batches of 3, and this run has 1", run, batch_size=1)
    with_caveat("in batches of 1 and 3", run, batch_size=1, use_cached_expl=True)


TRAINING = """
CONFIG, lr, losses = {'lr': 0.1}, 0.1, []
def make_model():
    model = nn.Linear(4, 3)
    model.lr = lr
    return model
def fit(model, dataset, seed):
    CONFIG['seed'] = seed
    inputs, labels = torch.utils.data.default_collate(list(dataset))
    loss = nn.functional.cross_entropy(model(inputs), labels)
    loss.backward()
    losses.append(loss.item())
    with torch.no_grad():
        model.weight -= 1000 * CONFIG['lr'] * model.lr * model.weight.grad
"""


@pytest.fixture
def train(tmp_path, monkeypatch):
    monkeypatch.setenv("TDAHUB_HOME", str(tmp_path / "home"))

    def build(scope, name="own", **card):
        card = {"id": name, "task": "class_detection", "bench_save_dir": tmp_path} | card
        code = {"model": scope["make_model"], "train_fn": scope["fit"]}
        return Benchmark.train(card, **own_objects() | code)

    return build


@pytest.mark.parametrize(
    ("edit", "named"), [("CONFIG['lr'] = 1e-6", "train_fn"), ("lr = 1e-6", "the model's code")]
)
def test_an_edited_global_never_gets_the_old_bundle(train, edit, named):
    old = train(scope := run_cell(TRAINING))
    assert train(scope).fingerprint == train(run_cell(TRAINING)).fingerprint == old.fingerprint
    with pytest.raises(ConfigError, match=f"built before {named} changed"):
        train(run_cell(edit, scope))
    new = train(scope, "new")
    assert new.sanity_check()["eval_accuracy"] < old.sanity_check()["eval_accuracy"]
    # As when a script that sweeps the value runs again, and trains nothing before this.
    assert train(run_cell(TRAINING + edit), "new").fingerprint == new.fingerprint


def test_a_pinned_train_fn_keeps_its_bundle_until_its_version_changes(train):
    def pinned(version, edit=""):
        scope = run_cell(TRAINING + edit)
        pin_code(version=version)(scope["fit"])
        return train(scope)

    assert pinned(1).fingerprint == pinned(1, "losses = [0]").fingerprint
    with pytest.raises(ConfigError, match="built before train_fn changed"):
        pinned(2)


def test_a_train_fn_that_cannot_be_read_in_full_is_not_taken_for_the_same_in_silence(train):
    cell = TRAINING + "import threading\nCONFIG['lock'] = threading.Lock()"
    for _ in range(2):
        with pytest.warns(UserWarning, match="fit uses an object of type lock"):
            train(run_cell(cell))


REGISTERED = {
    "registered model": (
        "@tdahub.register_model('edited')\ndef make(): return nn.Sequential(nn.Linear(4, 3), @@)",
        "nn.Identity()",
        "nn.Tanh()",
        {"model": {"name": "edited"}},
    ),
    "objective": (
        "@objectives.register_objective('edited')\nclass Mine(objectives.Objective):\n"
        " labels = 'classes'\n"
        " def measure(self, outputs, targets): return outputs[:, 0]\n"
        " def loss(self, outputs, targets): return (outputs[:, 0] - targets).abs() ** @@",
        "1",
        "2",
        {"objective": "edited"},
    ),
    "task": (
        "@benchmarks.register_task\nclass Mine(benchmarks.Task):\n"
        " name, summary = 'edited', 'Nothing.'\n"
        " def targets(self, built, predictions): return @@",
        "built.data.pool.labels",
        "predictions",
        {"task": "edited"},
    ),
}


@pytest.mark.parametrize("kind", REGISTERED)
def test_edited_code_that_a_card_names_never_gets_the_old_bundle(make_card, kind):
    cell, before, after, keys = REGISTERED[kind]

    def train(choice):
        run_cell(
            "import tdahub\nfrom tdahub import benchmarks, objectives\n"
            + cell.replace("@@", choice)
        )
        data = {name: rows for name, rows in own_objects().items() if "dataset" in name}
        linear = {"name": "linear", "args": {"in_features": 4, "num_outputs": 3}}
        return Benchmark.train(make_card(**{"model": linear} | keys), **data).fingerprint

    assert train(before) == train(before)
    with pytest.raises(ConfigError, match=f"built before the {kind}'s code changed"):
        train(after)


BOARD = """
from tdahub import benchmarks, metrics
@benchmarks.register_task
class Mine(benchmarks.Task):
    name, summary = 'reviewed', 'A constant.'
    def metric_args(self): return {'offset': OFFSET}
@metrics.register_metric('reviewed', official=True)
class Constant(metrics.QueryMetric):
    name = 'constant'
    def __init__(self, offset): self.offset = offset
    def compute(self, rows, truth):
        return {'constant': torch.full([len(rows)], VALUE + self.offset)}
VALUE, OFFSET = 1.0, 0.0
"""


def test_a_boards_review_notices_an_edited_metric_task_or_tdahub(make_card, tmp_path, monkeypatch):
    monkeypatch.setenv("TDAHUB_HOME", str(tmp_path))
    scope = run_cell(BOARD)
    bench = Benchmark.train(make_card(task="reviewed"))
    board = Leaderboard.init(tmp_path / "board", [bench], max_eval_n=QUERIES)
    board.submit("mine", SameLabel)

    def reviewed(edit=""):
        run_cell(edit, scope)
        board.review()
        return board.show()["small"][0]["score"], len([*tmp_path.glob("reviews/*")])

    files = reviewed()[1]
    assert reviewed() == (1, files)
    assert reviewed("VALUE = 2.0") == (2, 2 * files)
    monkeypatch.setattr(scorekeeper, "hash_package", lambda name: "a later commit")
    assert reviewed() == (2, 3 * files)
    with pytest.raises(IntegrityError, match="or metric_args"):
        reviewed("OFFSET = 1.0")


def test_subset_models_of_an_edited_registered_model_are_trained_again(make_card):
    def outcomes(spread):
        # It acts only after some steps, so the logits of a fresh model do not show it.
        run_cell(
            "import tdahub\n@tdahub.register_model('late')\nclass Late(nn.Linear):\n steps = 0\n"
            f" def noise(self): return {spread} * torch.randn(10) * (self.steps > 3)\n"
            " def forward(self, x):\n  self.steps += self.training\n"
            "  return super().forward(x.flatten(1)) + self.training * self.noise()"
        )
        model = {"name": "late", "args": {"in_features": 64, "out_features": 10}}
        task = {"task": "linear_datamodeling", "task_args": {"subsets": 3, "seeds": 1}}
        bench = Benchmark.train(make_card(id=f"late_{spread}", model=model, **task))
        return bench.ground_truth(bench.queries()).outcomes

    assert not outcomes(0).allclose(outcomes(5))


def test_a_format_1_bundle_is_matched_by_its_card_its_rows_and_what_the_code_does(tmp_path):
    shutil.copytree(FIXTURES / "v1_own/bundles/own", tmp_path / "own")
    card = {"id": "own", "task": "class_detection", "bench_save_dir": tmp_path}
    stored = json.loads((tmp_path / "own/manifest.json").read_text())["fingerprint"]
    assert Benchmark.train(card, **own_objects()).fingerprint == stored
    twice = {"train_fn": lambda *given: [own_objects()["train_fn"](*given) for _ in range(3)]}
    with pytest.raises(ConfigError, match="train_fn does not reproduce"):
        Benchmark.train(card, **own_objects() | twice)
    with pytest.raises(ConfigError, match="rows of its train"):
        Benchmark.train(card, **own_objects(rows=21))


@pytest.fixture(scope="module")
def read_own():
    own = Benchmark.load_pretrained(FIXTURES / "v1_own/bundles/own", model=own_objects()["model"])
    return partial(own.evaluate, Recipe, max_eval_n=QUERIES)


def test_a_format_1_entry_with_a_function_in_its_key_is_found_by_the_rest(read_own):
    read = partial(read_own, use_cached_expl=True, cache_dir=FIXTURES / "v1_own/explanations")
    found = with_caveat("objects given to it cannot be checked", read, scaled(2))
    assert found["score"] == read_own(scaled(2))["score"]
    for other in ({"eval_seed": 1}, {"expl_kwargs": scaled(2) | {"weights": 1}}):
        with pytest.raises(CacheError, match=f"differs in .*{next(iter(other))}"):
            read(**{"expl_kwargs": scaled(2)} | other)
    with pytest.raises(CacheError, match="Give the right one's folder"):
        read(scaled(2), cache_dir=FIXTURES / "v1_own/sweep")
    with_caveat("format 1", read, scaled(2), cache_dir=min(FIXTURES.glob("v1_own/sweep/*")))


def test_so_is_a_published_one(read_own, hub):  # noqa: F811
    folder, repo = FIXTURES / "v1_own/explanations", Repo("alice/scores", "alice")
    repo.prepare(None)
    files = {file.relative_to(folder).as_posix(): file for file in folder.glob("*/*")}
    repo.commit(files, "Add", parent=repo.resolve())
    found = with_caveat("format 1", read_own, scaled(2), explanations_repo=repo.id)
    assert found["score"] == read_own(scaled(2))["score"]


def test_a_format_2_entry_of_pinned_code_is_read_without_a_caveat(bench):
    run = partial(bench.evaluate, pin_code(version=1)(Pinned), None, 4, QUERIES)
    cached = run(cache_dir=FIXTURES / "v2/explanations", use_cached_expl=True)
    assert (cached["score"], cached.caveats) == (run()["score"], [])


def test_an_entry_made_from_what_the_code_had_changed_says_so_until_it_is_renewed(bench, tmp_path):
    class Drifting(SameLabel):
        def __init__(self, model, train_dataset, encoder):
            super().__init__(model, train_dataset)
            encoder.weight.data += 1

    def fresh():
        return {"encoder": torch.nn.Embedding.from_pretrained(torch.zeros(1, 1))}

    run, used = {"cache_dir": tmp_path, "max_eval_n": 3}, fresh()
    bench.evaluate(Drifting, used, cache_dir=tmp_path, max_eval_n=2)
    bench.evaluate(Drifting, used, **run)
    read = partial(bench.evaluate, Drifting, use_cached_expl=True, **run)
    with_caveat("had changed its own values in an earlier run", read, fresh())
    Benchmark.explain(bench, Drifting, fresh(), **run)
    assert read(fresh()).caveats == []


def test_a_task_whose_truth_has_changed_is_refused_at_load(make_card):
    def define(comparison):
        run_cell(
            "from tdahub import benchmarks, metrics\n"
            "@benchmarks.register_task\nclass Mine(benchmarks.Task):\n"
            " name, summary = 'own_class', 'Nothing.'\n"
            " def ground_truth(self, built, queries):\n"
            f"  same = built.data.train.labels {comparison} queries.targets[:, None]\n"
            "  return metrics.RelevanceTruth(same)"
        )

    define("==")
    path = Benchmark.train(make_card(task="own_class")).path
    define("+ 0 ==")
    assert Benchmark.load_pretrained(path).task == "own_class"
    define("+ 1 ==")
    with pytest.raises(IntegrityError, match="another ground_truth"):
        Benchmark.load_pretrained(path)


ARGUED = """
import numpy as np
from tdahub import benchmarks
class Args(benchmarks.TaskArgs):
    size: int = 1
@benchmarks.register_task
class Mine(benchmarks.Task):
    name, summary, args_type = 'argued', 'Nothing.', Args
    def metric_args(self): return {'k': @@}
    def ground_truth(self, built, queries):
        return [np.array(['a']), np.arange(3.)[::-1], torch.eye(2).to_sparse(), np.nan]
"""


def test_a_task_with_arguments_finds_its_bundle_until_its_metric_args_change(make_card):
    def built():
        run_cell(ARGUED.replace("@@", "1"))
        return Benchmark.train(make_card(task="argued")).path

    path = built()
    assert built() == path
    run_cell(ARGUED.replace("@@", "50"))
    with pytest.raises(IntegrityError, match="or metric_args"):
        Benchmark.load_pretrained(path)
