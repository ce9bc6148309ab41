import tempfile
import time
from pathlib import Path

import numpy as np
import pytest
import torch

from tdahub.errors import MetricError
from tdahub.explainers import GradDot, LoGra, SameLabel
from tdahub.metrics.builtin.cost import DiskUse, Latency, MemoryRise, PeakMemory, SetupTime
from tdahub.testing import run_metrics

BATCHES = [(torch.zeros(4, 1), torch.zeros(4))] * 3


class Costly:
    """Holds 8 MB, needs 12 MB more for each batch, and writes a temporary file."""

    def __init__(self):
        self.tensor, self.array = torch.ones(10**6), np.ones(10**6, np.float32)
        self.folder = tempfile.TemporaryDirectory()
        self.file = Path(self.folder.name, "file")
        self.file.write_bytes(bytes(1000))

    def explain(self, test_data, targets):
        scratch = self.tensor.repeat(3)
        scratch.view(3, -1).add_(1)
        self.file.write_bytes(self.file.read_bytes() + bytes(100))
        return test_data


def test_memory_and_disk_are_what_the_explainer_is_known_to_need():
    run_metrics(PeakMemory, [Costly], inputs=BATCHES, expected=20e6, tolerance=0.02)
    run_metrics(DiskUse, [Costly], inputs=BATCHES, expected=1300)


def test_set_up_and_latency_each_time_their_own_part(monkeypatch):
    now = [0.0]
    monkeypatch.setattr("tdahub.metrics.builtin.cost._clock", lambda: now[0])

    class Slow:
        def __init__(self):
            now[0] += 100

        def explain(self, test_data, targets):
            now[0] += 2
            return test_data

        def self_influence(self, batch_size):
            now[0] += 5
            return torch.zeros(50)

    expected = {"setup_time": 100, "latency": 0.5}
    run_metrics([SetupTime, Latency], [Slow], inputs=BATCHES, expected=expected)
    run_metrics(Latency, [Slow], expected=0.1)


@pytest.mark.parametrize("task", ["class_detection", "mislabeling_detection"])
def test_costs_join_a_result_and_leave_its_score(digits, task):
    costs = ["setup_time", "latency", "peak_memory", "disk_use"]
    result = digits(task).evaluate(GradDot, max_eval_n=20, metrics=costs)
    assert result["score"] == digits(task).evaluate(GradDot, max_eval_n=20)["score"]
    assert [result[key] > 0 for key in costs] == [True, True, True, False]
    assert not any(result.higher_is_better[key] or result.ci[key] for key in costs)


def test_disk_use_starts_from_an_empty_cache_and_leaves_the_users_alone(digits, tmp_path):
    class Cached(SameLabel):
        def __init__(self, model, train_dataset, cache_dir):
            super().__init__(model, train_dataset)
            Path(cache_dir, "index").write_bytes(bytes(500))

    (tmp_path / "old").write_bytes(bytes(9999))
    bench = digits("class_detection")
    assert bench.evaluate(Cached, {"cache_dir": tmp_path}, metrics="disk_use")["disk_use"] == 500
    assert sorted(path.name for path in tmp_path.iterdir()) == ["index", "old"]


class Hungry(SameLabel):
    """Holds `megabytes` in small tensors, which stay as garbage since it refers to itself."""

    def __init__(self, model, train_dataset, megabytes):
        super().__init__(model, train_dataset)
        self.held = [self, *(torch.ones(12_500) for _ in range(20 * megabytes))]
        time.sleep(0.5)  # so that the sampler gets a turn on a busy machine


needs_glibc = pytest.mark.skipif(MemoryRise().host is None, reason="needs glibc's allocator")


@needs_glibc
def test_each_method_has_its_own_peak_whatever_ran_before(digits):
    sizes = {"first": 40, "large": 200, "again": 40}
    methods = {name: (Hungry, {"megabytes": size}) for name, size in sizes.items()}
    found = digits("class_detection").compare(methods, max_eval_n=10, baselines=False, cost=True)
    peaks = {name: result.peak_bytes / 1e6 for name, result in found.results.items()}
    assert peaks == pytest.approx(sizes, abs=8)
    assert "peak MB" in found.table()
    assert "GPU MB" not in found.table()
    assert str(found.results["large"].peak_bytes) in found.to_csv()


@needs_glibc
def test_what_scoring_takes_between_blocks_is_not_the_methods():
    rise = MemoryRise()
    for _ in rise.during(iter(torch.zeros(2, 1))):
        scratch = torch.ones(25 * 10**6)
        time.sleep(0.05)
        del scratch
    assert rise.host < 5e6


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_peak_on_a_gpu_is_the_rise_over_what_was_there():
    held, _ = torch.ones(10**7, device="cuda"), torch.ones(10**8, device="cuda").sum()
    rise = MemoryRise()
    list(rise.during(held.repeat(2).sum() for _ in range(2)))
    assert rise.gpu == pytest.approx(8e7, rel=0.05)


def test_bytes_a_row_are_the_size_of_the_index_over_the_rows(digits, tmp_path):
    methods = {"logra": (LoGra, {"index": tmp_path, "rank": 4}), "dot": GradDot}
    found = digits("class_detection").compare(methods, max_eval_n=10, baselines=False)
    on_disk = sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file())
    assert found.results["logra"].stored_bytes_per_row == pytest.approx(on_disk / 1200, rel=0.02)
    assert found.results["dot"].stored_bytes_per_row is None
    assert "bytes a row" in found.table()


def test_a_matrix_has_no_cost_to_measure(digits):
    with pytest.raises(MetricError, match="runs an explainer itself"):
        digits("class_detection").score(torch.zeros(5, 1200), 5, metrics=["latency"])
