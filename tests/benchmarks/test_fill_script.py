"""The script that fills the catalog. It writes only to a catalog of its own."""

import importlib
import sys
from pathlib import Path

import pytest
import torch

from tdahub import Benchmark
from tdahub.benchmarks.core.method import Method
from tdahub.benchmarks.core.rows import Draw
from tdahub.benchmarks.evaluate.evaluation import Options
from tdahub.benchmarks.explain.attribution import Attribution
from tdahub.config.builtin import builtin_suites, expand_suites
from tdahub.explainers import GradDot
from tdahub.store import catalog
from tdahub.store.catalog import CATALOG


@pytest.fixture
def script(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts")
    monkeypatch.setattr(catalog, "CATALOG", tmp_path / "catalog")
    monkeypatch.setenv("TDAHUB_HOME", str(tmp_path / "home"))
    return importlib.import_module("fill_catalog")


def shipped(make_card, name, task, task_args, queries):
    ship = importlib.import_module("ship_bundles")
    card = make_card(id=name, task=task, task_args=task_args | {"run": "fixed"})
    card["eval_dataset"]["limit"] = queries
    built = Benchmark.train(card, workers=1)
    ship.pack(ship.slimmed(built._loaded, built.path.with_name(f"slim_{name}")).path)
    return built


def test_nothing_is_computed_twice_and_removal_is_tuned_apart_from_its_test_queries(
    script, make_card, monkeypatch
):
    lds = shipped(make_card, "lds", "linear_datamodeling", {"subsets": 20, "alpha": 0.9}, 100)
    removal = shipped(make_card, "removal", "counterfactual_removal", {"k": 3}, 30)
    computed, blocks = [], Attribution.blocks

    def recorded(self, start=0):
        temperature = (self.method.kwargs or {}).get("temperature", 1)
        computed.append((self.bench.card.id, self.queries.split, temperature))
        return blocks(self, start)

    monkeypatch.setattr(Attribution, "blocks", recorded)
    words = ["fill_catalog.py", "lds", "removal", "-e", "grad_dot", "--no-trivial"]
    for more in [], [], ["--redo"]:
        monkeypatch.setattr(sys, "argv", words + more)
        script.main()
    assert len(computed) == len(set(computed))
    assert ("removal", "tune") not in {each[:2] for each in computed}
    for built in lds, removal:
        held = Benchmark.load_pretrained(catalog.unpacked(built.config.id).path).results()
        assert held["grad_dot"]["score"] == pytest.approx(built.evaluate(GradDot)["score"])
        assert held["grad_dot"].is_timed
        assert held["grad_dot"].hardware.endswith("in CPU seconds")
        assert {trial["benchmark"] for trial in held["grad_dot tuned"].trials} == {"lds"}
    tuned_on = script.place_to_tune(removal._loaded).queries(Draw(split="tune")).ids.tolist()
    tune, test = lds.queries(split="tune").ids.tolist(), removal.queries().ids.tolist()
    assert set(tuned_on) == set(tune) - set(test) != set(tune)


@pytest.mark.parametrize("name", expand_suites(builtin_suites()))
def test_a_suite_lacks_only_the_methods_that_refuse_it(script, monkeypatch, name):
    monkeypatch.setattr(catalog, "CATALOG", CATALOG)
    assert [line for line in script.left_out(name) if " refused: " not in line] == []


def test_a_grid_grows_past_the_edge_that_is_best(script, make_card):
    class Cold(GradDot):
        grid = {"temperature": [0.01, 0.03, 0.1]}

    card = make_card(task="linear_datamodeling", task_args={"subsets": 30})
    bench = Benchmark.train(card, workers=1)
    narrow = bench.tune(Cold)
    wide = script.tuned(bench._loaded, Method(Cold), Options())
    assert narrow.at_edge == ["temperature"]
    assert wide.method.kwargs["temperature"] > 0.1
    assert wide.merit > max(trial["score"] for trial in narrow.trials)


def test_a_grid_with_a_valley_grows_past_both_edges(script, make_card):
    class Noisy(GradDot):
        grid = {"knob": [1.0, 10.0, 100.0]}

        def __init__(self, model, train_dataset, knob=10.0):
            super().__init__(model, train_dataset)
            self.noise = {1.0: 1, 100.0: 3, 1000.0: 0}.get(knob, 100)

        def explain(self, test_data, targets):
            scores = super().explain(test_data, targets)
            noise = torch.randn(scores.shape, generator=torch.Generator().manual_seed(0))
            return scores + self.noise * scores.std(1, keepdim=True) * noise

    card = make_card(task="linear_datamodeling", task_args={"subsets": 30})
    bench = Benchmark.train(card, workers=1)
    assert bench.tune(Noisy).expl_kwargs == {"knob": 1.0}
    assert script.tuned(bench._loaded, Method(Noisy), Options()).method.kwargs == {"knob": 1000.0}
