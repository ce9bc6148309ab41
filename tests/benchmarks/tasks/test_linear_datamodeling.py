import json
import shutil

import numpy as np
import pytest
import torch
from scipy import stats

from tdahub import Benchmark
from tdahub.benchmarks.core.registry import task_for
from tdahub.config.builtin import builtin_cards
from tdahub.config.card import load_card
from tdahub.errors import ConfigError, IntegrityError
from tdahub.explainers import Random
from tdahub.store.tensors import load_checkpoint, load_tensors
from tdahub.training.retraining import Retraining


@pytest.fixture
def lds_card(make_card, tmp_path, monkeypatch):
    monkeypatch.setenv("TDAHUB_HOME", str(tmp_path / "home"))

    def make(id="small", **args):
        args = {"subsets": 12, "seeds": 2} | args
        return make_card(id=id, task="linear_datamodeling", task_args=args)

    return make


def forbid_retraining(monkeypatch):
    monkeypatch.setattr(Retraining, "run", lambda *_: pytest.fail("a model was retrained"))


@pytest.mark.parametrize("measurement", ["margin", "log_prob"])
def test_outcomes_are_the_measurements_of_the_kept_checkpoints(lds_card, measurement):
    bench = Benchmark.train(lds_card(keep_checkpoints=True, measurement=measurement, alpha=0.3))
    queries = bench.queries(20)
    truth, model = bench.ground_truth(queries), bench.model
    assert truth.masks.sum(1).tolist() == [90] * 12
    assert truth.outcomes.shape == (2, 12, 20)
    load_checkpoint(model, bench.path / "subset_checkpoints/subset_00007_seed_1.safetensors")
    p = model(queries.inputs).detach().double().softmax(1)[range(20), queries.targets]
    expected = p.logit() if measurement == "margin" else p.log()
    torch.testing.assert_close(truth.outcomes[1, 7].double(), expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "oracle"), [("spearman", stats.spearmanr), ("Kendall", stats.kendalltau)]
)
def test_the_score_is_scipys_correlation_with_the_mean_over_seeds(lds_card, name, oracle):
    bench = Benchmark.train(lds_card(correlation=name))
    truth = bench.ground_truth(bench.queries(15))
    attributions = torch.randn(15, 300, generator=torch.Generator().manual_seed(0))
    pairs = zip(attributions @ truth.masks.float().T, truth.outcomes.mean(0).T, strict=True)
    result = bench.score(attributions, 15)
    assert result["score"] == pytest.approx(np.mean([oracle(*pair)[0] for pair in pairs]))
    assert ("noise_ceiling" in result) == (name == "spearman")


def test_another_measurement_needs_no_retraining_and_nor_does_scoring(lds_card, monkeypatch):
    first = Benchmark.train(lds_card())
    forbid_retraining(monkeypatch)
    second = Benchmark.train(lds_card("other", measurement="log_prob", subsets=11))
    assert abs(second.evaluate(Random, max_eval_n=None)["score"]) < 0.1
    assert not (first.path / "subset_checkpoints").exists()


def test_of_many_classes_only_the_measurements_are_stored(lds_card, monkeypatch):
    wide = {"model": {"name": "linear", "args": {"in_features": 64, "num_outputs": 100}}}
    bench = Benchmark.train(lds_card("wide", measurement="log_prob") | wide)
    assert load_tensors(bench.path / "subsets.safetensors").keys() == {"masks", "outcomes"}
    monkeypatch.setattr("tdahub.benchmarks.tasks.causal.stored_subsets._MAX_LOGITS", 100)
    whole = Benchmark.train(lds_card("whole", measurement="log_prob") | wide)
    assert "logits" in load_tensors(whole.path / "subsets.safetensors")
    found, expected = (each.ground_truth(each.queries()) for each in (bench, whole))
    torch.testing.assert_close(found.outcomes, expected.outcomes)


def test_a_sealed_dir_is_never_ignored(lds_card, make_card, tmp_path):
    sealing = lds_card("sealing", sealed_subsets=2)
    for _ in range(2):
        Benchmark.train(sealing, sealed_dir=tmp_path / "vault")
    with pytest.raises(IntegrityError, match="does not hold the sealed truth"):
        Benchmark.train(sealing, sealed_dir=tmp_path / "other")
    Benchmark.train(built := make_card(id="plain"))
    with pytest.raises(ConfigError, match="seals nothing"):
        Benchmark.train(built, sealed_dir=tmp_path / "vault")


def test_the_ensemble_is_apart_from_the_subset_models_and_reaches_explainers(lds_card):
    bench = Benchmark.train(lds_card(ensemble=3, keep_checkpoints=True))
    given = []

    class Looks(Random):
        def __init__(self, model, train_dataset, ensemble=None, **kwargs):
            super().__init__(model, train_dataset)
            given.extend(ensemble)

    bench.evaluate(Looks, max_eval_n=5)
    others = [*bench.path.glob("subset_checkpoints/*"), *bench.checkpoints]
    weights = {load_tensors(path)["fc.weight"].numpy().tobytes() for path in [*given, *others]}
    assert len(given) == 3
    assert len(weights) == 3 + len(others)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"alpha": 1}, "alpha"),
        ({"alpha": 0.001}, "is 0 rows"),
        ({"alpha": 0.9999}, "is 300 rows"),
        ({"subsets": 1}, "subsets"),
        ({"subsets": 10**9}, "limit of 1,000,000"),
        ({"seeds": 0}, "seeds"),
        ({"sealed_subsets": 1}, "at least 2"),
        ({"measurement": "loss"}, "Choose from: log_prob, margin"),
        ({"subset": 5}, "Did you mean 'subsets'"),
    ],
)
def test_bad_arguments_are_refused_before_any_training(lds_card, tmp_path, args, message):
    with pytest.raises(ConfigError, match=message):
        Benchmark.train(lds_card(**args))
    assert not list(tmp_path.rglob("*.safetensors"))


def test_the_secret_changes_the_seal_and_nothing_public(lds_card, tmp_path):
    card = lds_card(sealed_subsets=8)
    first = Benchmark.train(card)
    cached = sorted((tmp_path / "home").rglob("*"))
    second = Benchmark.train(card | {"bench_save_dir": tmp_path / "b"}, sealed_dir=tmp_path / "s")
    assert first.fingerprint == second.fingerprint
    assert first.seal != second.seal
    assert sorted((tmp_path / "home").rglob("*")) == cached

    queries = first.queries(10)
    truths = [first.ground_truth(queries), first.sealed_truth(queries)]
    truths.append(second.sealed_truth(queries, tmp_path / "s"))
    assert truths[2].outcomes.shape == (2, 8, 10)
    assert len(torch.cat([truth.masks for truth in truths]).unique(dim=0)) == 12 + 8 + 8

    secret = json.loads((tmp_path / "s/secret.json").read_text())["secret"]
    forms = [secret.encode(), bytes.fromhex(secret), str(int(secret, 16)).encode()]
    forms.append(truths[2].masks[0].numpy().tobytes())
    for path in [*second.path.rglob("*.*"), *(tmp_path / "home").rglob("*.*")]:
        assert not any(form in bytes(path) + path.read_bytes() for form in forms)


def test_attributions_fitted_to_the_public_truth_fail_on_the_sealed(lds_card):
    bench = Benchmark.train(lds_card(subsets=20, sealed_subsets=40))
    queries = bench.queries(40)
    public, sealed = bench.ground_truth(queries), bench.sealed_truth(queries)
    fitted = (public.masks.double().pinverse() @ public.outcomes.mean(0).double()).T
    assert bench.score(fitted, 40)["score"] > 0.99
    pairs = zip(fitted @ sealed.masks.double().T, sealed.outcomes.mean(0).T, strict=True)
    assert np.mean([stats.spearmanr(*pair)[0] for pair in pairs]) < 0.4


def test_a_sealed_build_resumes_under_its_secret(lds_card, monkeypatch):
    first = Benchmark.train(lds_card(sealed_subsets=8))
    seal = first.seal
    shutil.rmtree(first.path)
    forbid_retraining(monkeypatch)
    assert Benchmark.train(lds_card(sealed_subsets=8)).seal == seal


def test_bundles_may_share_a_sealed_dir_and_changed_truth_is_refused(lds_card, tmp_path):
    vault = tmp_path / "vault"
    first = Benchmark.train(lds_card(sealed_subsets=4), sealed_dir=vault)
    second = Benchmark.train(lds_card("other", sealed_subsets=6), sealed_dir=vault)
    queries = first.queries(5)
    assert [len(bench.sealed_truth(queries, vault).masks) for bench in (first, second)] == [4, 6]
    with pytest.raises(IntegrityError, match="does not hold the sealed truth"):
        first.sealed_truth(queries)
    shutil.copy(vault / f"{second.seal}.safetensors", vault / f"{first.seal}.safetensors")
    with pytest.raises(IntegrityError, match="does not match the hash"):
        first.sealed_truth(queries, vault)


def test_a_sealed_dir_that_would_be_published_or_unused_is_refused(lds_card, tmp_path):
    for inside in ("out/small/secret", "out/.small.building/secret"):
        with pytest.raises(ConfigError, match="inside the bundle"):
            Benchmark.train(lds_card(sealed_subsets=4), sealed_dir=tmp_path / inside)
    with pytest.raises(ConfigError, match="seals nothing"):
        Benchmark.train(lds_card(), sealed_dir=tmp_path / "vault")


@pytest.mark.parametrize("family", ["digits", "mnist", "cifar"])
def test_built_in_cards_of_one_group_train_the_same_model(family):
    lds, other = (
        load_card(builtin_cards()[f"{family}_{task}"])
        for task in ("linear_datamodeling", "class_detection")
    )
    assert lds.differences(other) == ["id", "description", "task", "task_args"]
    assert task_for(lds).args.seeds >= 2
