"""Building and evaluating on a GPU."""

import pytest
import torch

from tdahub import Benchmark, explainers
from tdahub.config.builtin import builtin_cards
from tdahub.config.documents import read_yaml

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
# Three of these are no methods, and the other two need text or a prompt.
_OTHERS = ("Explainer", "Gradients", "GradientBatch", "BM25", "LeaveOneOut")
NATIVE = [name for name in explainers.__all__ if name not in _OTHERS]


@pytest.mark.parametrize("name", [name for name in builtin_cards() if name.startswith("digits_")])
def test_a_gpu_build_repeats_and_scores_the_same_on_the_cpu(name, tmp_path, monkeypatch):
    state, builds = torch.cuda.get_rng_state(), []
    for folder in (tmp_path / "a", tmp_path / "b"):
        monkeypatch.setenv("TDAHUB_HOME", str(folder))
        card = {**read_yaml(builtin_cards()[name]), "bench_save_dir": folder}
        builds.append(Benchmark.train(card, device="cuda"))
    assert builds[0].fingerprint == builds[1].fingerprint
    assert torch.equal(torch.cuda.get_rng_state(), state)
    on_gpu, on_cpu = (
        bench.evaluate(explainers.GradDot, max_eval_n=100)["score"]
        for bench in (builds[0], Benchmark.load_pretrained(builds[0].path))
    )
    assert on_gpu == pytest.approx(on_cpu, abs=0.011)


@pytest.mark.parametrize("task", ["linear_datamodeling", "mislabeling_detection"])
@pytest.mark.parametrize("name", NATIVE)
def test_every_native_explainer_scores_the_same_on_a_gpu(digits, name, task):
    on_gpu, on_cpu = (
        bench.evaluate(getattr(explainers, name), max_eval_n=50)["score"]
        for bench in (Benchmark.load_pretrained(digits(task).path, device="cuda"), digits(task))
    )
    assert on_gpu == pytest.approx(on_cpu, abs=0.005)
