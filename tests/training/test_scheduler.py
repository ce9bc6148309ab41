import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest
import torch
from torch import nn

from tdahub.data.examples import Examples
from tdahub.errors import ConfigError
from tdahub.models.architectures import MLP
from tdahub.training import workers as local_workers
from tdahub.training.estimate import estimate
from tdahub.training.predict import predict
from tdahub.training.retraining import Run
from tdahub.training.scheduler import Scheduler
from tdahub.training.single import train_model
from tdahub.training.subsets import Subsets
from tdahub.training.workers import Workers
from tests.training.problems import MLP_ARGS, logits, plan

ROOT = Path(__file__).parents[2]


def own_model():
    return nn.Sequential(nn.Flatten(), nn.Linear(16, 3))


def test_masks_and_seeds_are_distinct_and_never_change():
    family = Subsets(rows=8, size=4, count=3, seeds=2, seed=42, purpose="subset")
    assert torch.stack([family.mask(0), family.mask(1)]).nonzero()[:, 1].tolist() == [
        0,
        1,
        2,
        7,
        1,
        3,
        4,
        5,
    ]
    assert len({run.seed for run in family.runs()}) == 6


@pytest.mark.parametrize("model", [{}, {"factory": own_model, "args": {}}])
def test_each_logit_is_that_of_a_fresh_model_trained_on_its_mask(tmp_path, model):
    work = plan(tmp_path, count=22, optimizer="sgd", **model)
    found, retraining = logits(work), work.retraining
    assert found.shape == (44, 9, 3)
    for run, expected in list(zip(work.runs, found, strict=True))[::7]:
        alone = retraining.fresh_model(run.seed)
        data = Examples(*retraining.train.take(run.mask.nonzero()[:, 0]))
        train_model(alone, data, retraining.recipe, run.seed)
        torch.testing.assert_close(expected, predict(alone, retraining.queries))


def test_a_built_in_architecture_that_a_function_changed_is_not_stacked(tmp_path):
    def with_tanh():
        model = MLP(**MLP_ARGS)
        model.relu_1 = nn.Tanh()
        return model

    assert plan(tmp_path, factory=with_tanh, args={}).retraining.stack_size() == 1


def test_more_subsets_and_seeds_reuse_the_cache_and_give_what_a_cold_build_gives(tmp_path):
    small = logits(plan(tmp_path / "warm", count=6, seeds=1))
    larger = plan(tmp_path / "warm", count=30, seeds=2)
    assert larger.missing() == 54
    assert torch.equal(logits(larger), logits(plan(tmp_path / "cold", count=30, seeds=2)))
    assert torch.equal(logits(larger)[:6], small)


@pytest.mark.parametrize("fixed", [False, True])
@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_a_run_without_a_place_has_the_same_bits_in_any_company(tmp_path, fixed, optimizer):
    # Sizes that no vector register divides, where a place in a stack decides the rounding.
    args = MLP_ARGS | {"hidden": [25, 13], "activation": "gelu"}
    retraining = plan(tmp_path, args=args, optimizer=optimizer, batch_size=7).retraining
    runs = [Run(torch.arange(40) != row, 0, fixed) for row in range(23)]

    def outputs(some):
        return torch.stack([x.outputs for x in Scheduler(retraining, Workers(1)).outcomes(some)])

    together = outputs(runs)
    for some in (slice(1, None), slice(19, 20), slice(3, 20, 5)):
        assert torch.equal(outputs(runs[some]), together[some])


def test_a_few_fixed_runs_do_not_train_a_full_stack(tmp_path):
    runs = [Run(torch.arange(40) != row, 0, fixed=True) for row in range(2)]
    jobs = Scheduler(plan(tmp_path).retraining, Workers(1)).jobs(runs)
    assert sum(map(len, jobs)) <= 10


def test_a_cache_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ConfigError, match="Cannot keep a retrained model in .*TDAHUB_HOME"):
        logits(plan(tmp_path / "file"))


@pytest.mark.parametrize(
    "change", [{"lr": 0.02}, {"epochs": 3}, {"args": MLP_ARGS | {"dropout": 0.3}}, {"keep": True}]
)
def test_another_recipe_or_model_is_not_served_from_the_cache(tmp_path, change):
    logits(plan(tmp_path))
    other = plan(tmp_path, **change)
    assert other.missing() == len(other.runs)


class Unseen(nn.Linear):
    """Nothing in its layers shows `later`, or the `scale` of its logits in training mode."""

    scale = 1.0

    def __init__(self, later):
        super().__init__(16, 3)
        self.later = later

    def forward(self, inputs):
        return super().forward(inputs.flatten(1)) * (self.scale if self.training else 1)


def test_a_users_model_is_known_by_its_arguments_and_by_its_output_within_rounding(
    tmp_path, monkeypatch
):
    def left(later):
        work = plan(tmp_path, 2, 1, factory=Unseen, args={"later": later})
        return work.missing()

    logits(plan(tmp_path, 2, 1, factory=Unseen, args={"later": [0.0]}))
    assert (left([0.0]), left([0.9])) == (0, 2)
    monkeypatch.setattr(Unseen, "scale", 1 + 1e-6)
    assert left([0.0]) == 0
    monkeypatch.setattr(Unseen, "scale", 2)
    assert left([0.0]) == 2


@pytest.mark.parametrize("damage", [lambda b: b[:-9], lambda b: b[:-99] + b"x" * 4 + b[-95:]])
def test_a_damaged_cache_file_is_trained_again(tmp_path, damage):
    work = plan(tmp_path)
    expected = logits(work)
    path = next(tmp_path.rglob("*.safetensors"))
    path.write_bytes(damage(path.read_bytes()))
    assert work.missing() == 1
    assert torch.equal(logits(work), expected)


def test_a_diverged_model_is_reported_by_subset_and_again_from_the_cache(tmp_path):
    for _ in range(2):
        with pytest.raises(ConfigError, match="diverged on subset 0 under seed index 0"):
            logits(plan(tmp_path, count=3, optimizer="sgd", lr=1e30))


def test_the_estimate_counts_what_is_left_and_the_bytes_that_get_written(tmp_path):
    logits(plan(tmp_path, count=20, seeds=1, keep=True))
    files = [file.read_bytes() for file in tmp_path.rglob("*.safetensors")]
    work = plan(tmp_path, count=20, seeds=2, keep=True)
    found = estimate(Scheduler(work.retraining, Workers(1)), work.runs)
    assert (found.models, found.cached_models) == (40, 20)
    # Each file has a header, a hash of 64 digits and a flag.
    written = sum(len(file) - 8 - int.from_bytes(file[:8], "little") - 65 for file in files)
    assert found.cache_bytes == written
    assert found.seconds > 0


def fragile(marks, parent):
    """A model that leaves a mark in each helper, and kills the first that trains it twice."""
    if os.getpid() != parent:
        mark = Path(marks) / str(os.getpid())
        if mark.exists() and not Path(marks, "killed").exists():
            Path(marks, "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        mark.touch()
    return own_model()


def test_a_killed_helper_costs_nothing_but_time(tmp_path, monkeypatch):
    monkeypatch.setattr(local_workers, "HELP_AFTER_SECONDS", 0)
    args = {"marks": str(tmp_path), "parent": os.getpid()}
    expected = logits(plan(tmp_path / "alone", factory=fragile, args=args))
    work = plan(tmp_path / "helped", factory=fragile, args=args)
    deadline = time.monotonic() + 120

    def after_the_kill(queue, wait, next_job=local_workers._Team.next_job):
        while wait and not (tmp_path / "killed").exists() and time.monotonic() < deadline:
            time.sleep(0.05)
        return next_job(queue, wait)

    monkeypatch.setattr(local_workers._Team, "next_job", after_the_kill)
    assert torch.equal(logits(work, workers=2), expected)
    assert (tmp_path / "killed").exists()


def test_a_script_with_no_main_guard_runs_once_and_its_model_reaches_a_helper(tmp_path):
    script = """
        import os, pathlib, time, torch
        from tdahub.training import workers as local_workers
        from tests.training.problems import logits, plan

        print("started")
        local_workers.HELP_AFTER_SECONDS = 0
        parent, mark, waiting = os.getpid(), pathlib.Path("helped"), False

        class Mine(torch.nn.Linear):
            def forward(self, inputs):
                if os.getpid() != parent:
                    print("a model may print")
                    mark.touch()
                while waiting and not mark.exists():
                    time.sleep(0.05)
                return super().forward(inputs.flatten(1))

        model = {"factory": Mine, "args": {"in_features": 16, "out_features": 3}}
        alone, work = logits(plan(pathlib.Path("a"), **model)), plan(pathlib.Path("b"), **model)
        waiting = True
        print(torch.equal(logits(work, workers=2), alone))
    """
    (tmp_path / "script.py").write_text(textwrap.dedent(script))
    done = subprocess.run(
        [sys.executable, "script.py"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (done.stdout, done.stderr) == ("started\nTrue\n", "")
