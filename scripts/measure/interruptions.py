"""Break off each long command with Ctrl-C, a kill and a full disk, and then run it again.

Every trial is a real process. It must end with one message, leave no process or lock, and on the
second run keep what it had finished and give the result of an unbroken run. The disk is a tmpfs
that is filled up, or where none may be mounted, RLIMIT_FSIZE. Linux only.
"""

import argparse
import json
import os
import resource
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from tdahub import Benchmark
from tdahub.testing.hub import Server, redirected, serve
from tdahub.testing.hub_server.state import Request, Response

FAULTS = ("ctrl-c", "kill", "full-disk")
LEFTOVERS = ("*.part", ".tmp??????", ".*.building", "*.unfinished", ".download-*")
CARD = {
    "id": "trial",
    "task": "linear_datamodeling",
    "task_args": {"subsets": 4, "ensemble": 4},
    "model": {"name": "mlp", "args": {"in_features": 64, "hidden": [64], "num_outputs": 10}},
    "training": {"optimizer": "adam", "lr": 0.01, "epochs": 20, "num_checkpoints": 4},
    "train_dataset": {"source": "builtin:digits", "split": "train"},
    "eval_dataset": {"source": "builtin:digits", "split": "test", "limit": 200},
}
SLOW = """
import time
from tdahub.explainers import GradDot

class Slow(GradDot):
    query_block_size = property(lambda self: 16, lambda self, size: None)

    def explain(self, test_data, targets):
        time.sleep(0.2)
        return super().explain(test_data, targets)
"""


@dataclass
class Job:
    """A command that works in the folder `disk`, where each `piece` is work that is finished."""

    disk: Path
    bundle: Path
    hub: Server
    pieces = ""

    def arguments(self) -> list[str]:
        raise NotImplementedError

    def result(self, output: str) -> object:
        return output

    def finished(self) -> set[object]:
        """Return what is finished. A piece that is made again is another."""
        found = (path.stat() for path in self.disk.glob(self.pieces))
        return {(status.st_ino, status.st_mtime_ns) for status in found}

    def is_midway(self, processes: int) -> bool:
        return len(self.finished()) >= 2


class Build(Job):
    """Broken off while a second process helps to retrain."""

    pieces = "home/subsets/*/*.safetensors"
    card = CARD | {"task_args": {"subsets": 500}}

    def arguments(self) -> list[str]:
        (self.disk / "card.yaml").write_text(json.dumps(self.card))
        return ["build", "card.yaml", "--out", "out", "--workers", "2"]

    def result(self, output: str) -> object:
        return json.loads(Path(output.strip(), "manifest.json").read_text())["fingerprint"]

    def is_midway(self, processes: int) -> bool:
        return processes > 1 and super().is_midway(processes)


class Train(Build):
    """Broken off while the main model trains."""

    pieces = "out/*/checkpoints/*.safetensors"
    card = CARD | {
        "task": "class_detection",
        "task_args": {},
        "training": {"optimizer": "adam", "lr": 0.001, "epochs": 200, "num_checkpoints": 5},
    }

    def is_midway(self, processes: int) -> bool:
        # Quick epochs are kept about a second's worth at a time.
        kept = [path.stat().st_mtime for path in self.disk.glob("out/*/.snapshot.*")]
        made = [path.stat().st_mtime for path in self.disk.glob(self.pieces)]
        return len(made) >= 2 and max(kept, default=0) > max(made)


class Explain(Job):
    pieces = "cache/*/*.safetensors"

    def arguments(self) -> list[str]:
        (self.disk / "slow.py").write_text(SLOW)
        return ["evaluate", str(self.bundle), "-e", "x=slow:Slow", "--cache-dir", "cache", "--json"]

    def result(self, output: str) -> object:
        return json.loads(output)["x"]["per_query"]


class Push(Job):
    """Broken off between the uploads of its large files. A piece is an upload."""

    @cached_property
    def repo(self) -> str:
        self.uploads: list[bytes] = []
        turn = threading.Lock()

        def slowly(request: Request) -> Response:
            if request.method == "PUT":
                with turn:
                    time.sleep(0.2)
                    self.uploads.append(request.body)
            return self.hub.answer(request)

        self.hub.respond = slowly
        return f"alice/{self.disk.name}"

    def arguments(self) -> list[str]:
        return ["push", str(self.bundle), self.repo]

    def finished(self) -> set[object]:
        return set({body: place for place, body in enumerate(self.uploads)}.items())

    def result(self, output: str) -> object:
        refs = self.hub.hub.repos["dataset", self.repo].refs
        return sorted(refs), Benchmark.load_pretrained(f"{self.repo}@v1").fingerprint


class Download(Job):
    pieces = "home/downloads/*/[!.]*/**/*.safetensors"

    def arguments(self) -> list[str]:
        def slowly(request: Request) -> Response:
            time.sleep(0.05)
            return self.hub.answer(request)

        self.hub.respond = slowly
        return ["verify", "alice/published"]


JOBS = {job.__name__.lower(): job for job in (Train, Build, Explain, Push, Download)}


def start(job: Job) -> subprocess.Popen[str]:
    for name in ("home", "tmp"):
        (job.disk / name).mkdir(exist_ok=True)
    places = {"TDAHUB_HOME": str(job.disk / "home"), "TMPDIR": str(job.disk / "tmp")}
    return subprocess.Popen(
        [sys.executable, "-m", "tdahub", *job.arguments()],
        cwd=job.disk,
        env=os.environ | places | {"HF_TOKEN": "alice"},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


def complete(job: Job) -> object:
    process = start(job)
    output, messages = process.communicate()
    if process.returncode or "Waiting for another process" in messages:
        raise RuntimeError(f"{job.arguments()} did not complete at once:\n{messages}")
    return job.result(output)


def processes_of(process: subprocess.Popen[str]) -> int:
    """Count the live processes of its session, which a child keeps when its parent dies."""
    count = 0
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            state, _, _, session, *_ = path.read_text().rpartition(")")[2].split()
            count += state != "Z" and int(session) == process.pid
    return count


def wait_until(condition: Callable[[], object], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with suppress(FileNotFoundError):  # renamed while it was being listed
            if condition():
                return True
        time.sleep(0.1)
    return False


def strike(fault: str, process: subprocess.Popen[str], disk: Path) -> None:
    if fault == "ctrl-c":
        os.killpg(process.pid, signal.SIGINT)  # as a terminal does
    elif fault == "kill":
        process.kill()
    elif disk.is_mount():
        with open(disk / "ballast", "wb", buffering=0) as ballast:
            while process.poll() is None:  # what the process frees is taken too
                try:
                    ballast.write(bytes(2**20))
                except OSError:
                    time.sleep(0.01)
    else:
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (0, 0))


def trial(job: Job, fault: str, unbroken: object) -> tuple[str, list[str]]:
    """Return a row of the table, and what went wrong."""
    process = start(job)
    wait_until(lambda: process.poll() is not None or job.is_midway(processes_of(process)), 300)
    if process.poll() is not None:
        raise RuntimeError(f"It ended before it could be broken off: {process.communicate()[1]}")
    before = job.finished()
    strike(fault, process, job.disk)
    messages = process.communicate()[1]
    alone = wait_until(lambda: not processes_of(process), 3)
    (job.disk / "ballast").unlink(missing_ok=True)
    same = complete(job) == unbroken
    endings = [line for line in messages.splitlines() if line.startswith(("Error", "Interrupted"))]
    expected = {"ctrl-c": (130,), "kill": (-9,), "full-disk": (0, 1)}[fault]
    checks = {
        f"status {process.returncode}": process.returncode in expected,
        messages: "Traceback" not in messages and len(endings) == (process.returncode > 0),
        "a process is left": alone,
        "finished work was done again": before <= job.finished(),
        "another result": same,
        "scratch files are left": not any(any(job.disk.rglob(name)) for name in LEFTOVERS),
    }
    kept = f"{len(before & job.finished())} of {len(before)}"
    row = f"{process.returncode} | {kept} | {' '.join(endings).replace(str(job.disk), 'DISK')}"
    return row, [fault for fault, passed in checks.items() if not passed]


@contextmanager
def small_disk(root: Path, mount: bool) -> Iterator[Path]:
    disk = Path(tempfile.mkdtemp(prefix="disk", suffix="0", dir=root))
    if mount:
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", disk], check=False)
    try:
        yield disk
    finally:
        if disk.is_mount():
            subprocess.run(["umount", "--lazy", disk], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--faults", nargs="+", choices=FAULTS, default=FAULTS)
    parser.add_argument("--no-mount", action="store_true", help="Use RLIMIT_FSIZE.")
    options, failed = parser.parse_args(), False
    with tempfile.TemporaryDirectory() as scratch, serve({}) as hub, redirected(hub.url):
        root = Path(scratch)
        os.environ["TDAHUB_HOME"] = str(root / "home")
        bench = Benchmark.train(CARD | {"bench_save_dir": root})
        bench.push_to_hub("alice/published", token="alice")
        print(
            "| job | fault | exit status | pieces kept | message | verdict |\n" + "|---" * 6 + "|"
        )
        for name in options.jobs:
            with small_disk(root, mount=False) as disk:
                unbroken = complete(JOBS[name](disk, bench.path, hub))
            for fault in options.faults:
                with small_disk(root, fault == "full-disk" and not options.no_mount) as disk:
                    row, faults = trial(JOBS[name](disk, bench.path, hub), fault, unbroken)
                    how = " (tmpfs)" if disk.is_mount() else " (RLIMIT_FSIZE)"
                fault += how * (fault == "full-disk")
                print(f"| {name} | {fault} | {row} | {'; '.join(faults) or 'ok'} |", flush=True)
                failed |= bool(faults)
    sys.exit(failed)


if __name__ == "__main__":
    main()
