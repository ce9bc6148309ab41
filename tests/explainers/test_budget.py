import platform
import subprocess
import sys

import psutil
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from tdahub.errors import ExplainerError
from tdahub.explainers import GradDot
from tdahub.gradients import budget

GB = 2**30


@pytest.mark.parametrize(
    ("line", "file"),
    [("0::/job/step", "job/memory.max"), ("4:memory:/job", "memory/job/memory.limit_in_bytes")],
)
def test_the_default_stays_within_a_jobs_limit(line, file, tmp_path, monkeypatch):
    limit = psutil.Process().memory_info().rss + GB // 4
    for name, text in {"own": line, "memory.max": "max", file: str(limit)}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(budget, "_CGROUPS", tmp_path)
    monkeypatch.setattr(budget, "_OWN_CGROUP", tmp_path / "own")
    found = budget.Budget("Mine", None)
    assert found.bytes == pytest.approx(0.75 * GB / 4, rel=0.1)
    with pytest.raises(ExplainerError, match="three quarters of what is free"):
        found.require(GB, "this", "do less")


def test_a_thousand_queries_on_a_million_rows_are_one_block_if_their_scores_fit(monkeypatch):
    data = TensorDataset(torch.ones(1, 2).expand(10**6, 2), torch.zeros(10**6).long())
    for free, fits in [(12, True), (4, False)]:
        monkeypatch.setattr(budget, "free_bytes", lambda _, free=free: free * GB)
        explainer = GradDot(nn.Linear(2, 2), data)
        assert (explainer.query_block_size >= 1000) is fits
    assert len(list(explainer.gradients.queries(*data[:1000]))) == 1


JOIN = """
import psutil, torch
from tdahub.gradients.batch import GradientBatch, join

torch.ones(2**22)  # Once this is freed, glibc puts smaller tensors on its heap.
passes, pins = [], []
for _ in range(16):
    layers = {str(layer): torch.ones(1, 512, 1024) for layer in range(24)}
    passes.append(GradientBatch(layers, torch.ones(1)))
    pins.append(torch.ones(2**20))  # so that the heap cannot shrink from its end
del layers
before = psutil.Process().memory_info().rss
whole = join(passes)
print((psutil.Process().memory_info().rss - before) / whole.nbytes)
"""


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="Only glibc keeps what is freed.")
def test_joined_passes_do_not_take_their_room_twice():
    growth = subprocess.run([sys.executable, "-c", JOIN], capture_output=True, check=True).stdout
    assert float(growth) < 0.4
