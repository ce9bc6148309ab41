import copy
import json
import shutil
from dataclasses import replace
from itertools import permutations

import pytest
import torch
from typer.testing import CliRunner

from tdahub import Benchmark, Comparison
from tdahub.benchmarks.benchmark import loaded_of
from tdahub.benchmarks.core.verdict import save_verdict, shipped_verdict, verdict_of
from tdahub.benchmarks.evaluate.baselines import best_blind_ranking
from tdahub.cli import app
from tdahub.config.builtin import builtin_cards, builtin_suites, expand_suites
from tdahub.config.card import load_card
from tdahub.errors import ConfigError
from tdahub.explainers import EKFAC, GradDot
from tdahub.leaderboard import Leaderboard
from tdahub.metrics import RelevanceTruth
from tdahub.metrics.builtin.retrieval import (
    AveragePrecision,
    ReciprocalRank,
    TopKPrecision,
    TopKRecall,
)
from tdahub.store.bundle import AUDIT, attach, open_bundle
from tdahub.store.manifest import write_manifest
from tdahub.testing import local_hub
from tdahub.training.trainer import Trainer
from tdahub.training.workers import Workers
from tests.interruptions import each_stop


@pytest.mark.parametrize(
    "metric", [AveragePrecision(), ReciprocalRank(), TopKPrecision(2), TopKRecall(2)]
)
@pytest.mark.parametrize("seed", range(4))
def test_no_order_of_the_rows_beats_the_best_blind_ranking(metric, seed):
    draw = torch.Generator().manual_seed(seed)
    owners = torch.cat([torch.arange(3), torch.randint(4, (3,), generator=draw)])
    relevant = torch.randint(3, (7, 1), generator=draw) == owners

    def scores(rankings):
        truth = RelevanceTruth(relevant.repeat(len(rankings), 1))
        values = metric.compute(rankings.repeat_interleave(7, 0), truth)[metric.name]
        return values.view(-1, 7).mean(1)

    best = scores(torch.tensor(list(permutations(range(6)))).double()).max()
    assert scores(best_blind_ranking(metric, relevant)[None]).item() == pytest.approx(best.item())


def test_sets_that_overlap_in_part_have_no_known_best_ranking():
    relevant = torch.tensor([[True, True, False], [False, True, True]])
    assert best_blind_ranking(AveragePrecision(), relevant) is None


def test_class_detection_fails_since_the_label_alone_wins_it(digits):
    audit = digits("class_detection").audit(["grad_cos"], max_eval_n=30, tune=False)
    assert not audit.passed
    assert audit.reasons[0].startswith("The trivial same_label scores 1.000")
    assert audit.figures["headroom"] == 0


def test_one_shortcut_fails_since_one_ranking_serves_all_queries_though_it_is_causal(digits):
    audit = digits("shortcut_detection").audit(["grad_cos"], max_eval_n=30)
    (reason,) = audit.reasons
    assert " scores 1.000, which the best of grad_cos does not beat" in reason
    assert audit.scores["best_query_blind"]["score"] == 1
    assert audit.scores["query_blind"]["score"] > 0.95
    assert audit.figures["effect_without_own_rows"] < 0.2
    assert audit.figures["effect_without_other_rows"] > 0.8


def test_several_shortcuts_fail_since_their_marks_can_be_counted(digits):
    bench = digits("multi_shortcut_detection")
    audit = bench.audit(["ekfac"], max_eval_n=24, tune=False, retrain=False)
    assert audit.reasons[0].startswith("The trivial weighted_overlap scores 1.000")
    assert "the best of ekfac (not tuned) does not beat" in audit.reasons[0]
    assert audit.scores["best_query_blind"]["score"] < 0.6
    assert audit.reasons[-1].endswith("was not checked.")


def test_a_method_that_replays_training_passes_against_ekfac_on_the_initial_weights(make_card):
    card = make_card(
        task="linear_datamodeling", task_args={"subsets": 30, "alpha": 0.98, "run": "fixed"}
    )
    bench = Benchmark.train(card | {"training": {"optimizer": "sgd", "lr": 0.3, "epochs": 3}})
    audit = bench.audit(["unrolled"], max_eval_n=10, tune=False, save=True)
    assert audit.passed
    assert "unrolled" in bench.audit(max_eval_n=10, tune=False).scores
    assert "beats all 8 trivial scores that were tried" in audit.reasons[0]
    trainer = Trainer(loaded_of(bench).retraining, bench.config.seed, Workers(1))
    model, queries = copy.deepcopy(bench.model), bench.queries(10)
    model.load_state_dict(trainer.main_run.start().weights)
    scores = EKFAC(model, bench.train_dataset).explain(queries.inputs, queries.targets)
    expected = bench.score(scores, max_eval_n=10)["score"]
    assert audit.scores["untrained_ekfac"]["score"] == pytest.approx(expected, abs=1e-3)


def test_the_pass_of_an_earlier_audit_opens_as_no_pass_and_may_be_replaced(make_card, tmp_path):
    bench = Benchmark.train(make_card())
    earlier = {"format_version": 2, "passed": True, "reasons": ["It won."], "queries": 200}
    rest = {"figures": {}, "scores": {"ekfac": 0.9}, "fingerprint": bench.fingerprint}
    attach(bench.path, AUDIT, earlier | rest)
    found = bench.compare({"dot": GradDot}, max_eval_n=5, baselines=False)
    assert found.results["dot"].audit.passed is None
    assert "has yet to pass its audit. It passed an earlier audit" in found.to_markdown()
    assert "outdated" in found.to_csv()
    board = Leaderboard.init(tmp_path / "board", [bench], max_eval_n=5)
    stored = json.loads((tmp_path / "board/board.json").read_text())
    stored["benchmarks"][0]["audit"] = {"passed": True, "reasons": ["It won."]}
    (tmp_path / "board/board.json").write_text(json.dumps(stored | {"format_version": 3}))
    page = board.render().read_text()
    assert "It passed an earlier audit" in page
    assert ">audited<" not in page
    bench.audit(["grad_dot"], max_eval_n=5, tune=False, retrain=False, save=True)
    assert verdict_of(loaded_of(bench).bundle).passed is False


def test_truth_that_names_the_wrong_rows_is_not_causal(digits):
    class Misled(type(digits("shortcut_detection"))):
        def ground_truth(self, queries):
            return RelevanceTruth(super().ground_truth(queries).relevant.roll(1, 1))

    bench = Misled.load_pretrained(digits("shortcut_detection").path)
    assert "The truth is not causal" in bench.audit(["grad_cos"], max_eval_n=30).reasons[-1]


def test_on_mislabeling_a_cheap_learner_is_the_score_to_beat(digits):
    audit = digits("mislabeling_detection").audit(["grad_cos"], tune=False)
    assert audit.reasons[0].startswith("The trivial kernel_learner scores 0.9")
    assert audit.scores["query_blind"]["score"] > 0.8
    assert audit.figures["ceiling"] == pytest.approx(1 - 0.1 / 2, abs=0.002)


def test_a_diagnostic_has_nothing_to_win(digits):
    audit = digits("top_k_cardinality").audit()
    assert (audit.passed, audit.scores) == (False, {})
    assert "diagnostic" in repr(audit)


@pytest.mark.parametrize("names", [[], [GradDot], ["random"], ["tests.fixtures.runs:Pinned"]])
def test_only_built_in_methods_can_earn_a_verdict(digits, names):
    with pytest.raises(ConfigError, match=r"built-in explainers|trivial score"):
        digits("class_detection").audit(names)


def test_a_saved_verdict_keeps_the_fingerprint_and_shows_everywhere(make_card, tmp_path):
    bench = Benchmark.train(make_card())
    assert "audit" not in bench.compare({"dot": GradDot}, baselines=False).to_markdown()
    command = ["audit", str(bench.path), "-e", "grad_dot", "--max-eval-n", "20", "--save"]
    assert CliRunner().invoke(app, command).exit_code == 1
    info = json.loads(CliRunner().invoke(app, ["info", str(bench.path), "--json"]).stdout)
    assert (info["fingerprint"], info["audit"]["passed"]) == (bench.fingerprint, False)
    bench.compare({"dot": GradDot}, baselines=False).to_json(tmp_path / "table.json")
    note = "FAILS its audit. The trivial same_label"
    assert note in Comparison.from_json(tmp_path / "table.json").to_latex().replace(r"\_", "_")
    with local_hub():
        bench.push_to_hub("alice/audited", token="alice")
        loaded = Benchmark.load_pretrained("alice/audited", tmp_path / "cache")
        with pytest.raises(ConfigError, match="cannot be saved"):
            loaded.audit(save=True)
        again = Benchmark.load_pretrained(shutil.copytree(loaded.path, tmp_path / "copy"))
        again.audit(["grad_cos"], max_eval_n=20, retrain=False, save=True)
        again.push_to_hub("alice/audited", token="alice")
        card = (
            Benchmark.load_pretrained("alice/audited", tmp_path / "cache").path / "README.md"
        ).read_text()
    assert loaded.fingerprint == bench.fingerprint
    assert card.count("This benchmark fails its audit.") == 1
    assert "was not checked" in card


def test_every_core_benchmark_has_passed_and_a_changed_card_has_no_verdict():
    for name in expand_suites(builtin_suites()):
        card = load_card(builtin_cards()[name])
        assert shipped_verdict(card).passed, name
    assert shipped_verdict(card.model_copy(update={"seed": 1})) is None


def as_another_build(bench, path):
    bundle = loaded_of(bench).bundle
    manifest = replace(bundle.manifest, fingerprint="0" * 64)
    write_manifest(shutil.copytree(bundle.path, path), manifest)
    return replace(bundle, path=path, manifest=manifest)


def test_a_cards_verdict_says_if_it_is_of_another_build_and_is_not_for_other_weights(
    digits, tmp_path
):
    built = digits("class_detection")
    assert verdict_of(as_another_build(built, tmp_path / "rebuilt")).reasons == [
        *shipped_verdict(built.config).reasons,
        "The audit was of another build of this card.",
    ]
    card = built.config.model_copy(update={"bench_save_dir": tmp_path})
    adopted = Benchmark.train(card, checkpoints=built.checkpoints[:1])
    assert verdict_of(loaded_of(adopted).bundle) is None


def test_a_cards_verdict_is_not_for_a_build_on_other_rows_or_with_another_model(digits, tmp_path):
    built = digits("class_detection")
    card = built.config.model_copy(update={"bench_save_dir": tmp_path})
    bundle = as_another_build(built, tmp_path / "rebuilt")
    assert verdict_of(bundle) is not None
    (bundle.path / "data.json").write_text(json.dumps({"train": {"sha256": "1" * 64}}))
    assert verdict_of(bundle) is None
    own = Benchmark.train(
        card, model=lambda: torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 10))
    )
    assert verdict_of(loaded_of(own).bundle) is None


def test_a_verdict_records_its_queries_and_arguments_and_a_weaker_one_cannot_replace_it(make_card):
    bench = Benchmark.train(make_card())
    audit = bench.audit(["ekfac"], max_eval_n=12, retrain=False, save=True)
    stored = json.loads((bench.path / "audit.json").read_text())
    assert (stored["queries"], stored["arguments"]["ekfac"].keys()) == (
        12,
        {"damping", "temperature"},
    )
    assert "tuned to damping=" in audit.reasons[0]
    assert audit.reasons[0].endswith("on 12 test queries.")
    with pytest.raises(ConfigError, match="rests on 12 queries, and one on 2 cannot"):
        bench.audit(["ekfac"], max_eval_n=2, save=True)


def test_a_save_that_is_stopped_leaves_the_old_verdict_or_the_new(make_card):
    bench = Benchmark.train(make_card())
    old = bench.audit(["grad_dot"], max_eval_n=5, retrain=False, save=True)._verdict
    new, newer = (old.model_copy(update={"reasons": [word]}) for word in ("new", "newer"))
    bundle, seen = loaded_of(bench).bundle, []
    for _ in each_stop(bench.path, lambda: save_verdict(bundle, new)):
        seen.append(verdict_of(open_bundle(bench.path)))
        save_verdict(bundle, newer)
        assert json.loads((bench.path / "audit.json").read_text())["reasons"] == ["newer"]
        assert verdict_of(open_bundle(bench.path)) == newer
    assert seen == [old, old, new, new]
