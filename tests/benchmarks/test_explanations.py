import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import yaml
from typer.testing import CliRunner

from tdahub import Benchmark, Explainer
from tdahub.benchmarks.explain import cache_key
from tdahub.cli import cache as cache_command
from tdahub.errors import CacheError, HubError
from tdahub.explainers import GradDot, Random
from tdahub.gradients.caveats import caveat
from tdahub.hub.repo import Repo
from tdahub.store.explanations import CONFIG, entries_in
from tests.hub.faults import drop_after, error_before, flip_a_byte, hub, inject  # noqa: F401

pytestmark = pytest.mark.filterwarnings("error:The entry")

SEEN = []  # the size of each batch that Noisy was given
SIGN = 1


class Noisy(Explainer):
    """Depends on the model, the query and the random state."""

    def __init__(self, model, train_dataset, scale=1.0, cache_dir=None, api_key=None):
        super().__init__(model, train_dataset)
        self.scale = scale

    def explain(self, test_data, targets):
        if str(sum(SEEN)) == os.environ.get("STOP_AT"):
            raise KeyboardInterrupt
        SEEN.append(len(targets))
        noise = torch.rand(len(targets), len(self.train_dataset))
        return (noise * self.model(test_data)[:, :1]) * self.scale * SIGN


@pytest.fixture(autouse=True)
def _fresh():
    SEEN.clear()


@pytest.fixture
def bench(make_card):
    return Benchmark.train(make_card())


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


def interrupted(call, rows):
    SEEN.clear()
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setenv("STOP_AT", str(rows))
        call()
    SEEN.clear()


def assert_same(first, second):
    assert dict(first) == dict(second)
    assert first.ci == second.ci
    assert all(torch.equal(first.per_query[key], second.per_query[key]) for key in first.per_query)


TASKS = [
    "class_detection",
    "mislabeling_detection",
    "model_randomization",
    "shortcut_detection",
    "top_k_cardinality",
]


@pytest.mark.parametrize(
    ("task", "explainer"), [*((task, GradDot) for task in TASKS), (TASKS[2], Random)]
)
def test_a_cached_score_equals_a_direct_one(digits, cache, task, explainer):
    bench, run = digits(task), {"max_eval_n": 20, "repeats": 2, "seed": 3}
    direct = bench.evaluate(explainer, **run)
    entry = Benchmark.explain(bench, explainer, cache_dir=cache, **run)
    for place in (cache, entry):
        cached = bench.evaluate(explainer, cache_dir=place, use_cached_expl=True, **run)
        assert_same(cached, direct)
    assert_same(bench.evaluate(explainer, cache_dir=cache / "second", **run), direct)
    cached = bench.evaluate(explainer, cache_dir=cache / "second", use_cached_expl=True, **run)
    assert_same(cached, direct)


def test_one_pass_feeds_every_member_of_a_group(digits, cache):
    Benchmark.explain(digits("class_detection"), Noisy, cache_dir=cache, max_eval_n=30)
    other = digits("top_k_cardinality")
    Benchmark.explain(other, Noisy, cache_dir=cache, max_eval_n=30)
    cached = other.evaluate(Noisy, max_eval_n=30, cache_dir=cache, use_cached_expl=True)
    assert SEEN == [30]
    assert_same(cached, other.evaluate(Noisy, max_eval_n=30))


@pytest.mark.parametrize(
    ("change", "part"),
    [
        ({"training": {"optimizer": "adam", "lr": 0.01, "epochs": 2}}, "the model"),
        ({"train_dataset": {"source": "builtin:digits", "split": "train"}}, "the training data"),
        ({"eval_dataset": {"source": "builtin:digits", "split": "test"}}, "the queries"),
    ],
)
def test_a_group_whose_members_differ_raises(make_card, cache, change, part):
    first = Benchmark.train(make_card(explanations_group="g"))
    second = Benchmark.train(make_card(id="second", explanations_group="g", **change))
    Benchmark.explain(first, Random, cache_dir=cache)
    for read in (True, False):
        with pytest.raises(CacheError, match=f"share the explanations_group g.*{part}"):
            second.evaluate(Random, cache_dir=cache, use_cached_expl=read)


@pytest.mark.parametrize(
    ("change", "part"),
    [
        ({"explainer_cls": Random}, "explainer"),
        ({"expl_kwargs": {"scale": 2}}, r"expl_kwargs \({'scale': 2} here, {} there\)"),
        ({"max_eval_n": 5}, r"max_eval_n \(5 here, 1000 there\)"),
        ({"eval_seed": 1}, "eval_seed"),
        ({"split": "tune"}, "split"),
        ({"repeats": 2}, r"seed \(1 here, 0 there\)"),
    ],
)
def test_a_miss_says_which_part_differs(bench, cache, change, part):
    entry = Benchmark.explain(bench, Noisy, cache_dir=cache)
    for place in (cache, entry):
        with pytest.raises(CacheError, match=f"differs in {part}[^;]*$"):
            bench.evaluate(
                **{"explainer_cls": Noisy} | change, cache_dir=place, use_cached_expl=True
            )


def test_a_retrained_benchmark_does_not_get_the_old_attributions(bench, make_card, cache):
    first = Benchmark.explain(bench, Noisy, cache_dir=cache)
    shutil.rmtree(bench.path)
    bench = Benchmark.train(make_card(seed=1))
    with pytest.raises(CacheError, match="differs in the model"):
        bench.evaluate(Noisy, cache_dir=cache, use_cached_expl=True)
    assert Benchmark.explain(bench, Noisy, cache_dir=cache) != first


def test_an_ensemble_is_in_the_key_of_explainers_that_take_one(make_card, cache):
    class Ensembled(Noisy):
        def __init__(self, model, train_dataset, ensemble=()):
            super().__init__(model, train_dataset, scale=1 + len(ensemble))

    plain = Benchmark.train(make_card(explanations_group="g"))
    task = {"task": "linear_datamodeling", "task_args": {"subsets": 4, "seeds": 1, "ensemble": 2}}
    other = Benchmark.train(make_card(id="other", explanations_group="g", **task))
    for explainer, entries in [(Noisy, 1), (Ensembled, 2)]:
        paths = {Benchmark.explain(each, explainer, cache_dir=cache) for each in (plain, other)}
        assert len(paths) == entries


def test_partials_of_one_class_do_not_share_an_entry(bench, cache):
    paths = {Benchmark.explain(bench, partial(Noisy, scale=s), cache_dir=cache) for s in (1, -1)}
    assert len(paths) == 2


@pytest.mark.parametrize("through", ["explain", "evaluate"])
def test_an_interrupted_pass_resumes_at_its_last_block(bench, cache, through):
    run = {"explainer_cls": Noisy, "batch_size": 10, "max_eval_n": 45}
    direct = bench.evaluate(**run)
    start = partial(Benchmark.explain, bench) if through == "explain" else bench.evaluate
    interrupted(lambda: start(**run, cache_dir=cache), 20)
    with pytest.raises(CacheError, match="unfinished, at row 20 of 45"):
        bench.evaluate(**run, cache_dir=cache, use_cached_expl=True)
    resumed = start(**run, cache_dir=cache)
    assert SEEN == [10, 10, 5]
    if through == "evaluate":
        assert_same(resumed, direct)
        # The time of the last 25 queries is not the cost of all 45.
        assert (resumed.cached, resumed.models_trained, direct.cached) == (True, None, False)
    assert_same(bench.evaluate(**run, cache_dir=cache, use_cached_expl=True), direct)


class Unsure(Noisy):
    def explain(self, test_data, targets):
        caveat(f"It is unsure of {len(targets)} queries.", "Ask again.")
        return super().explain(test_data, targets)


@pytest.mark.filterwarnings("ignore:.*It is unsure")
def test_an_explainers_doubts_survive_resuming_caching_and_publishing(bench, cache, hub):  # noqa: F811
    run = {"explainer_cls": Unsure, "batch_size": 10, "max_eval_n": 25}
    expected = ["It is unsure of 10 queries", "It is unsure of 5 queries"]
    assert bench.evaluate(**run).caveats == expected
    interrupted(lambda: Benchmark.explain(bench, **run, cache_dir=cache), 20)
    assert bench.evaluate(**run, cache_dir=cache).caveats == expected
    with pytest.warns(UserWarning, match="Of the entry .*: It is unsure"):
        assert bench.evaluate(**run, cache_dir=cache, use_cached_expl=True).caveats == expected
    Benchmark.explain_and_push_to_hub(bench, **run, cache_dir=cache, repo_id="a/b", token="a")
    assert bench.evaluate(**run, explanations_repo="a/b").caveats == expected


def test_an_entry_outlives_an_interrupted_rewrite_and_spares_other_files(bench, cache):
    entry = Benchmark.explain(bench, Noisy, None, 10, cache_dir=cache)
    (entry / "notes.txt").write_text("mine")
    interrupted(lambda: bench.evaluate(Noisy, None, 10, cache_dir=entry), 20)
    cached = bench.evaluate(Noisy, None, 10, cache_dir=entry, use_cached_expl=True)
    assert_same(bench.evaluate(Noisy, None, 10, cache_dir=entry), cached)
    assert (entry / "notes.txt").read_text() == "mine"


def test_two_writers_compute_one_pass(bench, cache):
    with ThreadPoolExecutor(2) as pool:
        jobs = [
            pool.submit(Benchmark.explain, bench, Noisy, None, 1, cache_dir=cache) for _ in "ab"
        ]
    assert jobs[0].result() == jobs[1].result()
    assert sum(SEEN) == len(bench.queries())


def test_changed_source_is_reported_and_never_mixed_with_the_old(bench, cache, monkeypatch):
    run = {"batch_size": 10, "max_eval_n": 30, "cache_dir": cache}
    Benchmark.explain(bench, Noisy, **run)
    interrupted(lambda: bench.evaluate(Noisy, **run), 20)
    old = Noisy.explain
    monkeypatch.setattr(Noisy, "explain", lambda self, x, y: -old(self, x, y))
    with pytest.warns(UserWarning, match="Noisy computes now: its code has changed"):
        bench.evaluate(Noisy, **run, use_cached_expl=True)
    Benchmark.explain(bench, Noisy, **run)
    assert SEEN == [10, 10, 10]
    assert_same(
        bench.evaluate(Noisy, **run, use_cached_expl=True), bench.evaluate(Noisy, None, 10, 30)
    )


def test_a_sweep_over_a_global_is_never_served_the_earlier_pass(bench, cache, monkeypatch):
    run = {"batch_size": 10, "max_eval_n": 30}
    explain = partial(Benchmark.explain, bench, Noisy, **run, cache_dir=cache)
    read = partial(bench.evaluate, Noisy, **run, cache_dir=cache, use_cached_expl=True)
    explain()
    monkeypatch.setitem(globals(), "SIGN", -1)
    with pytest.warns(UserWarning, match="has changed"):
        read()
    interrupted(explain, 20)
    monkeypatch.setitem(globals(), "SIGN", 2)
    explain()
    assert SEEN == [10, 10, 10]
    assert_same(read(), bench.evaluate(Noisy, **run))


DAMAGE = {
    "flipped": lambda path, _: path.write_bytes(path.read_bytes()[:-2] + b"\1\2"),
    "truncated": lambda path, _: path.write_bytes(path.read_bytes()[:-1]),
    "missing": lambda path, _: path.unlink(),
    "swapped": lambda path, other: shutil.copy(other, path),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_block_is_never_scored_and_is_mended(bench, cache, damage):
    run = {"batch_size": 10, "max_eval_n": 30, "cache_dir": cache}
    first, second, _ = sorted(Benchmark.explain(bench, Noisy, **run).glob("*.safetensors"))
    DAMAGE[damage](second, first)
    with pytest.raises(CacheError, match="is damaged"):
        bench.evaluate(Noisy, **run, use_cached_expl=True)
    SEEN.clear()
    Benchmark.explain(bench, Noisy, **run)
    assert SEEN == [10, 10]
    assert_same(
        bench.evaluate(Noisy, **run, use_cached_expl=True), bench.evaluate(Noisy, None, 10, 30)
    )


@pytest.mark.parametrize(
    ("text", "message"), [("[", "is damaged"), ("", "is damaged"), ("format_version: 4", "Upgrade")]
)
def test_an_unreadable_config_is_a_clear_error(bench, cache, text, message):
    (Benchmark.explain(bench, Random, cache_dir=cache) / CONFIG).write_text(text)
    with pytest.raises(CacheError, match=message):
        bench.evaluate(Random, cache_dir=cache, use_cached_expl=True)


def test_a_cache_that_cannot_be_written_is_a_clear_error(bench, cache):
    cache.write_text("a file")
    with pytest.raises(CacheError, match="Cannot use the explanation cache"):
        Benchmark.explain(bench, Random, cache_dir=cache)


def test_the_config_describes_the_run_without_paths_or_secrets(bench, cache, tmp_path):
    arguments = {"scale": 2, "cache_dir": str(tmp_path), "api_key": "hf_secret"}
    entry = Benchmark.explain(bench, Noisy, arguments, cache_dir=cache)
    text = (entry / CONFIG).read_text()
    assert yaml.safe_load(text)["expl_kwargs"]["scale"] == 2
    assert str(tmp_path) not in text
    assert "hf_secret" not in text
    elsewhere = arguments | {"cache_dir": "other"}
    assert Benchmark.explain(bench, Noisy, elsewhere, cache_dir=cache) == entry


def test_the_cache_command_lists_and_removes_entries_alone(bench, cache):
    def command(*words):
        return CliRunner().invoke(cache_command.app, [*words, "--cache-dir", str(cache)])

    entry = Benchmark.explain(bench, Random, cache_dir=cache)
    interrupted(
        lambda: Benchmark.explain(bench, Noisy, None, 10, cache_dir=cache, max_eval_n=30), 20
    )
    (cache / "mine").mkdir()
    shown = command().stdout
    assert shown == command("list").stdout
    assert all(word in shown for word in (entry.name, "complete", "20/30 rows", "max_eval_n=30"))
    for words in ([], ["mine"], [".."], [entry.name, "typo"], [entry.name, "--all"]):
        assert isinstance(command("remove", *words).exception, CacheError)
    assert command("remove", entry.name).stdout == f"Removed {entry.name}\n"
    assert len(entries_in(cache)) == 1
    command("remove", "small")
    assert [path.name for path in cache.glob("[!.]*")] == ["mine"]


def push(bench, cache, *arguments, **options):
    options = {"repo_id": "alice/scores", "token": "alice", "max_eval_n": 30} | options
    return Benchmark.explain_and_push_to_hub(bench, *arguments, cache_dir=cache, **options)


@pytest.mark.parametrize("task", TASKS[:3])
def test_published_explanations_score_as_computed_ones(hub, digits, cache, task):  # noqa: F811
    bench, run = digits(task), {"max_eval_n": 30, "repeats": 2}
    direct = bench.evaluate(GradDot, **run)
    inject(hub, "POST .*/commit/", drop_after)
    push(bench, cache, GradDot, repeats=2)
    shutil.rmtree(cache)
    inject(hub, "GET .*safetensors", flip_a_byte)
    assert_same(bench.evaluate(GradDot, **run, explanations_repo="alice/scores"), direct)
    commit = Repo("alice/scores").resolve("v1")
    hub.requests.clear()
    assert_same(bench.evaluate(GradDot, **run, explanations_repo=f"alice/scores@{commit}"), direct)
    assert hub.requests == []


def test_a_repo_gathers_passes_in_versions_of_few_files(hub, bench, cache):  # noqa: F811
    repo = Repo("alice/scores")
    push(bench, cache, Noisy, None, 1)
    push(bench, cache, Random, None, 1)
    push(bench, cache / "other", Random, None, 1)
    assert repo.tags() == ["v1", "v2"]
    assert len(repo.files(repo.resolve())) == 6
    SEEN.clear()
    assert bench.evaluate(Noisy, None, 1, 30, explanations_repo=repo.id).cached
    assert SEEN == []
    with pytest.raises(CacheError, match="differs in explainer"):
        bench.evaluate(Random, max_eval_n=30, explanations_repo=f"{repo.id}@v1")
    with pytest.raises(CacheError, match="random.* differs in max_eval_n"):
        bench.evaluate(Random, explanations_repo=repo.id)


def test_a_block_changed_on_the_hub_is_not_scored(hub, bench, cache):  # noqa: F811
    [block] = push(bench, cache, Random).glob("*.safetensors")
    repo, name = Repo("alice/scores", "alice"), f"{block.parent.name}/{block.name}"
    repo.commit({name: block.read_bytes()[:-2] + b"\1\2"}, "Edit", parent=repo.resolve())
    with pytest.raises(CacheError, match="is damaged"):
        bench.evaluate(Random, max_eval_n=30, explanations_repo=repo.id)


def test_nothing_is_computed_for_a_repo_that_cannot_take_it(hub, bench, cache):  # noqa: F811
    bench.push_to_hub("alice/bench", token="alice")
    for options in ({"token": None}, {"token": "bob"}, {"repo_id": "alice/bench"}):
        with pytest.raises(HubError):
            push(bench, cache, Noisy, **options)
    assert SEEN == []
    with pytest.raises(HubError, match="holds no explanations"):
        bench.evaluate(Noisy, explanations_repo="alice/bench")


def test_a_failed_push_does_not_cost_the_pass(hub, bench, cache):  # noqa: F811
    inject(hub, "POST .*/commit/", error_before, times=4)
    with pytest.raises(HubError, match="the same call again only pushes"):
        push(bench, cache, Noisy)
    push(bench, cache, Noisy)
    assert SEEN == [30]
    assert Repo("alice/scores").tags() == ["v1"]


def test_memory_is_no_part_of_a_built_in_methods_key_and_precision_is(bench, cache, monkeypatch):
    read = {"cache_dir": cache, "use_cached_expl": True}
    with monkeypatch.context() as older:  # which keyed an entry by all the arguments
        older.setattr(cache_key, "SPEED_ONLY", ())
        first = bench.evaluate(GradDot, {"memory_gb": 2}, cache_dir=cache)
    assert bench.evaluate(GradDot, {"memory_gb": 2}, **read)["score"] == first["score"]
    bench.evaluate(GradDot, {"memory_gb": 3}, cache_dir=cache)
    assert bench.evaluate(GradDot, **read).cached
    with pytest.raises(CacheError, match="precision"):
        bench.evaluate(GradDot, {"precision": "bfloat16"}, **read)
