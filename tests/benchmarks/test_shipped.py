"""The bundles that the package carries, and the results that are stored with them."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file

from tdahub import Benchmark
from tdahub.benchmarks import compare_suite, location
from tdahub.benchmarks.core.registry import recipe_differences
from tdahub.config.builtin import CREDIT_KEYS, builtin_cards, builtin_suites, expand_suites
from tdahub.config.card import load_card
from tdahub.config.documents import read_yaml
from tdahub.errors import ConfigError
from tdahub.explainers import GradDot
from tdahub.explainers.registry import resolve_explainer
from tdahub.store.catalog import CATALOG, shipped_names, unpacked
from tdahub.store.results import listed_results

SMALL = "digits_fixed_lds_99"
REFILL = "If the change is meant, run scripts/fill_catalog.py with --redo."
RECOMPUTE = """
import sys
from tdahub.benchmarks.suites import recompute
from tdahub.hub.transport import Unreachable

try:
    found = recompute([name := sys.argv[1]], method := sys.argv[2])
except Unreachable:
    raise SystemExit(75)
print(*found.difference(name, method, f"{method} again"))
"""


def test_the_suites_are_shipped_in_25_megabytes():
    suites = expand_suites(builtin_suites())
    assert shipped_names() == sorted([*suites, "gsm8k_linear_datamodeling"])
    assert sum(path.stat().st_size for path in CATALOG.rglob("*") if path.is_file()) <= 25e6


@pytest.mark.parametrize("name", shipped_names())
def test_a_shipped_bundle_is_that_of_its_card_and_holds_nothing_of_others(name):
    card, bundle = load_card(builtin_cards()[name]), unpacked(name)
    differences = recipe_differences(card, bundle.card)
    differences += [key for key in CREDIT_KEYS if getattr(card, key) != getattr(bundle.card, key)]
    assert not differences, f"Run scripts/ship_bundles.py {name}"
    assert not bundle.files_in("data")
    assert not {"frozen.safetensors", "model/tokenizer.json"} & bundle.manifest.files.keys()
    assert "targets" not in load_file(bundle.file("truth.safetensors"))
    assert any(entry.file and not entry.baseline for entry in listed_results(bundle.path).values())


def test_loading_trains_nothing_needs_no_network_and_mends_its_copy(tmp_path, monkeypatch):
    monkeypatch.delattr(location, "build_bundle")
    monkeypatch.delenv("TDAHUB_DATA_MIRROR", raising=False)
    monkeypatch.setenv("TDAHUB_HOME", str(tmp_path))
    first = Benchmark.load_pretrained(SMALL, offline=True)
    assert first.path.is_relative_to(tmp_path)
    first.checkpoints[-1].write_bytes(b"damaged")
    packed = json.loads((CATALOG / SMALL / "manifest.json").read_text())["fingerprint"]
    assert Benchmark.load_pretrained(SMALL, offline=True).fingerprint == packed
    assert Benchmark.from_config(builtin_cards()[SMALL]).fingerprint == packed


def test_a_changed_card_is_a_local_build_that_joins_no_stored_results(tmp_path):
    card = read_yaml(builtin_cards()["digits_removal_6"]) | {"seed": 1, "bench_save_dir": tmp_path}
    local = Benchmark.train(card)
    assert "local build" in str(local.compare({"a": GradDot}, max_eval_n=2, baselines=False))
    with pytest.raises(ConfigError, match="local build"):
        compare_suite(local, {"mine": GradDot}, with_results=True)


def test_the_results_of_a_shipped_benchmark_cannot_be_changed():
    bench = Benchmark.load_pretrained(SMALL)
    with pytest.raises(ConfigError, match="the same for everyone"):
        bench.save_results(bench.compare({"mine": GradDot}, with_results=True))


@pytest.mark.parametrize(
    ("name", "methods"),
    [(SMALL, None), ("digits_leave_one_out", ["ekfac"]), ("digits_removal_6", ["ekfac"])],
)
def test_every_method_still_gives_its_stored_scores(name, methods):
    bench = Benchmark.load_pretrained(name, workers=1)
    listed, tried = listed_results(bench.path), []
    for method, held in bench.results().items():
        if methods is None or method in methods:
            cls = resolve_explainer(held.explainer.rpartition(".")[2])
            # A trivial score is quick, and may depend on the other queries.
            queries = held.n_queries if listed[method].baseline else 3
            now = bench.evaluate(cls, held.expl_kwargs, max_eval_n=queries).per_query["score"]
            then = held.per_query["score"][:queries]
            assert now.tolist() == pytest.approx(then.tolist(), abs=0.005), f"{method}: {REFILL}"
            tried.append(method)
    assert len(tried) >= (len(methods) if methods else 30)


@pytest.mark.parametrize(
    "result", [("sst2_tiny_fixed_lds_99", "ekfac"), ("pythia_fixed_lds_99", "grad_dot")], ids=str
)
def test_a_method_on_a_pretrained_model_still_gives_its_stored_scores(
    mirror, users_environment, result
):
    run = subprocess.run(
        [sys.executable, "-c", RECOMPUTE, *result],
        env=users_environment,
        text=True,
        capture_output=True,
    )
    if run.returncode == 75:
        pytest.skip("The Hub cannot be reached")
    assert run.returncode == 0, run.stderr
    assert [*map(float, run.stdout.split())] == pytest.approx([0, 0, 0], abs=1e-3), REFILL


def test_the_index_is_read_without_torch():
    code = (
        "import sys; from tdahub.store import catalog, results; "
        f"print(len(results.listed_results(catalog.CATALOG / {SMALL!r})), 'torch' in sys.modules)"
    )
    count, has_torch = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert (int(count) > 30, has_torch) == (True, "False")


def test_the_readme_shows_the_stored_scores():
    readme = (Path(__file__).parents[2] / "README.md").read_text()
    rows = re.findall(r"^\| `(\w+)`(?: †)? \| ([\d. |−]+) \|$", readme, re.MULTILINE)
    listed = [listed_results(CATALOG / name) for name in builtin_suites()["lm_core"]]
    assert len(rows) > 3
    for method, cells in rows:
        shown = [float(cell.replace("−", "-")) for cell in cells.split("|")]
        assert shown == [round(each[method].score, 2) for each in listed]
