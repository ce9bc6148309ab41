"""A real Ray cluster on the loopback interface."""

import os
import signal
import tempfile
from pathlib import Path

import pytest
import torch
from torch import nn

from tdahub.errors import ConfigError
from tdahub.explainers import TrackStar
from tdahub.training.retrainer import Retrainer
from tdahub.training.workers import Workers
from tests.training.problems import logits, plan

ray = pytest.importorskip("ray")

# A node dies unless its metrics agent is up in 15 seconds, which on a busy machine the agent
# spends searching the dashboard's modules. No job needs one.
QUICK_AGENT = """
import pkgutil, sys
if any(argument.endswith("dashboard/agent.py") for argument in sys.orig_argv):
    pkgutil.walk_packages = lambda *_, **__: []
"""


@pytest.fixture(scope="module")
def cluster():
    from ray.cluster_utils import Cluster

    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as folder:
        patch.setenv("RAY_TMPDIR", folder)
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_raylet_start_wait_time_s", "90")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        patch.setattr("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False)
        # The dashboard's process asks the clouds' metadata services, even with statistics off.
        patch.setattr("ray._private.node.Node.start_api_server", lambda *_, **__: None)
        Path(folder, "sitecustomize.py").write_text(QUICK_AGENT)
        for path in (Path(__file__).parents[2], folder):
            patch.setenv("PYTHONPATH", str(path), prepend=os.pathsep)
        # A home that cannot be made: the workers must manage without the builder's folders.
        patch.setenv("TDAHUB_HOME", os.path.join(os.devnull, "home"))
        nodes = Cluster(enable_token_auth=False)
        nodes.add_node(
            num_cpus=1,
            node_ip_address="127.0.0.1",
            object_store_memory=80 * 2**20,
            include_dashboard=False,
            no_monitor=True,
        )
        yield nodes.address
        nodes.shutdown()


def doomed(marks, builder, fail=False):
    """A model whose third copy outside the builder kills its process."""
    if os.getpid() != builder:
        if fail:
            raise RuntimeError("no such layer here")
        with Path(marks).open("a") as file:
            print(os.getpid(), file=file)
        if len(Path(marks).read_text().split()) == 3:
            os.kill(os.getpid(), signal.SIGKILL)
    return nn.Sequential(nn.Flatten(), nn.Dropout(0.2), nn.Linear(16, 3))


def test_a_cluster_that_loses_a_worker_half_way_gives_the_truth_of_one_process(cluster, tmp_path):
    model = {"factory": doomed, "args": {"marks": str(tmp_path / "marks"), "builder": os.getpid()}}
    expected = logits(plan(tmp_path / "alone", count=3, **model))
    assert torch.equal(logits(plan(tmp_path / "ray", count=3, **model), ray=cluster), expected)
    starts = (tmp_path / "marks").read_text().split()
    assert (len(starts), len(set(starts))) == (6 + 1, 2)  # only the model in hand was lost
    assert not ray.is_initialized()


def test_stacks_come_out_the_same_and_a_failing_job_is_explained(cluster, tmp_path):
    ray.init(cluster)
    try:
        found = logits(plan(tmp_path / "ray", count=30), ray=cluster)
        assert torch.equal(found, logits(plan(tmp_path / "alone", count=30)))
        args = {"marks": "", "builder": os.getpid(), "fail": True}
        with pytest.raises(ConfigError, match="failed on the Ray cluster.*no such layer here"):
            logits(plan(tmp_path, count=2, seeds=1, factory=doomed, args=args), ray=cluster)
        assert ray.is_initialized()
    finally:
        ray.shutdown()


def test_a_cluster_retrains_fixed_runs_on_demand_as_one_process_does(
    cluster, tmp_path, monkeypatch
):
    retraining = plan(tmp_path).retraining
    keep, rows = torch.arange(len(retraining.train)) > torch.arange(3)[:, None], torch.eye(3).long()

    def outputs(home, workers):
        monkeypatch.setenv("TDAHUB_HOME", str(tmp_path / home))
        retrainer = Retrainer(retraining, torch.empty(0), 5, workers)
        return retrainer.retrained(keep, rows, [5], True, "margin").measurements

    assert torch.equal(outputs("ray", Workers(ray=cluster)), outputs("alone", Workers(1)))


class Doomed(nn.Linear):
    """Its twentieth run outside the builder kills its process."""

    def forward(self, inputs):
        if os.getpid() != self.builder:
            with open(self.marks, "a") as file:
                print(os.getpid(), file=file)
            if len(Path(self.marks).read_text().split()) == 20:
                os.kill(os.getpid(), signal.SIGKILL)
        return super().forward(inputs)


def test_two_workers_of_which_one_is_killed_fill_the_index_of_one_process(
    cluster, tmp_path, monkeypatch
):
    monkeypatch.setattr("tdahub.gradients.index._SHARD_TOKENS", 2)
    model, rows = Doomed(4, 3), (torch.randn(60, 4), torch.arange(60) % 3)
    model.builder, model.marks = os.getpid(), str(tmp_path / "marks")
    found = TrackStar(model, rows, rank=2, ray=cluster).explain(*rows)
    assert found.equal(TrackStar(model, rows, rank=2).explain(*rows))
    assert len(set((tmp_path / "marks").read_text().split())) >= 2
