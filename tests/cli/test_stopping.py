"""Real processes and signals. scripts/measure/interruptions.py tries every command and fault."""

import os
import resource
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from tdahub import Benchmark
from tdahub.errors import CacheError
from tdahub.explainers import SameLabel
from tests.hub.faults import hub, inject  # noqa: F401

BUNDLE = Path(__file__).parents[1] / "fixtures/v1/bundles/lds"
PROGRAM = """
import os, signal, time
from tdahub.cli import exits
exits._SECONDS_TO_TIDY_UP = 0.5
signal.signal(signal.SIGINT, signal.default_int_handler)
with exits.stopping_cleanly():
    try:
        {}
    finally:
        {}
"""


def stop(work, tidying="print('tidied')"):
    command = [sys.executable, "-c", PROGRAM.format(work, tidying)]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


@pytest.mark.parametrize(
    ("work", "status", "start"),
    [
        ("signal.raise_signal(signal.SIGINT)", 130, "Interrupted."),
        ("signal.raise_signal(signal.SIGTERM)", 143, "Interrupted."),
        ("os.write(os.open('/dev/full', os.O_WRONLY), b'x')", 1, "Error: Cannot write to the disk"),
        ("open('/', 'w')", 1, "Error: Cannot use /: Is a directory."),
    ],
)
def test_a_signal_a_bad_path_or_a_full_disk_is_one_message_after_tidying_up(work, status, start):
    run = stop(work)
    (message,) = run.stderr.splitlines()
    assert (run.returncode, run.stdout, message[: len(start)]) == (status, "tidied\n", start)


@pytest.mark.parametrize("tidying", ["time.sleep(600)", "raise ImportError"])
def test_ctrl_c_ends_a_command_whatever_a_library_makes_of_it(tidying):
    run = stop("signal.raise_signal(signal.SIGINT)", tidying)
    assert (run.returncode, len(run.stderr.splitlines())) == (130, 1)


def test_any_other_fault_keeps_its_traceback():
    assert "Traceback" in stop("open('/no/such/file')").stderr


def kill_at(hub, pattern, *arguments):  # noqa: F811
    """Run the command line, and kill it when it makes a matching request."""
    started = threading.Event()

    def kill(answer):
        started.wait()
        process.kill()
        process.wait()
        raise ConnectionAbortedError

    inject(hub, pattern, kill)
    command = [sys.executable, "-m", "tdahub", *map(str, arguments)]
    process = subprocess.Popen(command, env=os.environ | {"HF_TOKEN": "alice"})
    started.set()
    assert process.wait(120) == -signal.SIGKILL
    hub.requests.clear()


def test_a_killed_push_uploads_nothing_twice(hub):  # noqa: F811
    kill_at(hub, "POST .*/commit/", "push", BUNDLE, "alice/lds")
    bench = Benchmark.load_pretrained(BUNDLE)
    bench.push_to_hub("alice/lds", token="alice")
    assert not [line for line in hub.requests if line.startswith("PUT")]
    assert Benchmark.load_pretrained("alice/lds@v1").fingerprint == bench.fingerprint


def test_a_killed_download_keeps_its_files_and_leaves_no_scratch(hub, tmp_path):  # noqa: F811
    Benchmark.load_pretrained(BUNDLE).push_to_hub("alice/lds", token="alice")
    kill_at(hub, "GET .*/truth.safetensors", "verify", "alice/lds")
    assert list(tmp_path.rglob(".download-*"))
    Benchmark.load_pretrained("alice/lds")
    assert [Path(line).name for line in hub.requests if "/resolve/" in line] == [
        "truth.safetensors"
    ] * 2
    assert not list(tmp_path.rglob(".download-*"))


def test_a_pass_that_runs_out_of_disk_resumes_at_its_last_block(tmp_path):
    bench, limits = Benchmark.load_pretrained(BUNDLE), resource.getrlimit(resource.RLIMIT_FSIZE)
    calls = []

    class Filling(SameLabel):
        def explain(self, test_data, targets):
            calls.append(len(targets))
            if len(calls) == 3:
                resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
            return super().explain(test_data, targets)

    run = {"batch_size": 2, "max_eval_n": 8, "cache_dir": tmp_path}
    try:
        with pytest.raises(CacheError, match="Make room"):
            bench.evaluate(Filling, **run)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    resumed = bench.evaluate(Filling, **run)
    assert len(calls) == 3 + 2
    assert resumed["score"] == bench.evaluate(SameLabel, max_eval_n=8)["score"]
