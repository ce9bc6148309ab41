"""Who runs jobs: a Ray cluster, or this process together with helper processes.

A helper is a fresh interpreter that is sent its work. Unlike a `multiprocessing` child, it never
imports the caller's script, so that needs no ``__main__`` guard; and it ends when its parent does.
loky's executor is no substitute: it waits forever for a worker that is killed while it answers.
"""

import logging
import os
import pickle
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import cycle, islice
from numbers import Integral
from types import ModuleType
from typing import IO, Any

import cloudpickle
import torch

from tdahub._progress import notice
from tdahub.errors import ConfigError
from tdahub.training.devices import pool
from tdahub.training.retraining import FORMAT_VERSION, Finish, Job, Outcome, Retraining

# A helper takes seconds to import torch, which work that ends this soon would not repay.
HELP_AFTER_SECONDS = 4.0
# It watches its parent from the start, and so does not outlive one that is killed meanwhile.
_HELPER = """
import os, pickle, sys, threading, time
def leave_with(parent):
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)
threading.Thread(target=leave_with, args=[os.getppid()], daemon=True).start()
sys.path[:] = pickle.load(sys.stdin.buffer)
from tdahub.training.workers import serve
serve()
"""
_RETRIES = 5


@dataclass(frozen=True)
class Workers:
    """`count` processes here or, if it has an address, a `ray` cluster."""

    count: int | None = None
    ray: str | None = None

    def __post_init__(self) -> None:
        if self.count is not None and not (isinstance(self.count, Integral) and self.count > 0):
            raise ConfigError(f"workers must be a whole number of 1 or more, not {self.count!r}.")

    def on(self, device: torch.device) -> list[torch.device]:
        """Return the device of each process here, this one first. By default a GPU gets one."""
        count = self.count or (usable_cores() if device.type == "cpu" else 1)
        return list(islice(cycle(pool(device)), count))

    def run(self, retraining: Retraining, jobs: Sequence[Job], finish: Finish) -> None:
        """Call `finish` with each job's outcomes. That may happen in another thread."""
        if self.ray:
            run_on_ray(retraining, jobs, finish, self.ray)
        else:
            _run_locally(retraining, jobs, finish, self.on(retraining.device))


def usable_cores() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1


def _run_locally(
    retraining: Retraining, jobs: Sequence[Job], finish: Finish, devices: Sequence[torch.device]
) -> None:
    """Work in a process for each of `devices`, of which this one is the first.

    The job of a helper that fails goes back in the queue. If the fault is the job's own, it so
    comes to this process in the end, and is raised here.
    """
    team = _Team(retraining, jobs, finish)
    threads = [
        threading.Thread(target=team.help, args=[device], daemon=True)
        for device in devices[1 : len(jobs)]
    ]
    for thread in threads:
        thread.start()
    try:
        while job := team.next_job(wait=True):
            team.deliver(job, retraining.run(job))
    finally:
        team.dismiss()
        for thread in threads:
            thread.join()


class _Team:
    def __init__(self, retraining: Retraining, jobs: Sequence[Job], finish: Finish) -> None:
        self._retraining = retraining
        self._finish = finish
        self._waiting = deque(jobs)
        self._unfinished = len(jobs)
        self._changed = threading.Condition()
        self._dismissed = threading.Event()
        self._helpers: list[subprocess.Popen[bytes]] = []
        self._failure: Exception | None = None

    def next_job(self, wait: bool) -> Job | None:
        with self._changed:
            if wait:
                self._changed.wait_for(
                    lambda: self._waiting or not self._unfinished or self._failure
                )
                if self._failure:
                    raise self._failure
            return self._waiting.popleft() if self._waiting else None

    def deliver(self, job: Job, outcomes: list[Outcome]) -> None:
        with self._changed:
            try:
                self._finish(job, outcomes)
                self._unfinished -= 1
            except Exception as error:
                self._failure = error
            self._changed.notify_all()

    def dismiss(self) -> None:
        with self._changed:
            self._dismissed.set()
            for helper in self._helpers:
                helper.kill()

    def help(self, device: torch.device) -> None:
        """Start a helper and feed it jobs until none is left."""
        self._dismissed.wait(HELP_AFTER_SECONDS)
        job = None
        try:
            with self._changed:
                if self._dismissed.is_set() or not self._waiting:
                    return
                helper = subprocess.Popen(
                    [sys.executable, "-P", "-c", _HELPER],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                    env=os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
                )
                self._helpers.append(helper)
            with helper:
                _send(helper.stdin, sys.path)
                _ask(helper, replace(self._retraining, device=device))
                while job := self.next_job(wait=False):
                    self.deliver(job, _ask(helper, job))
        except Exception as error:
            if not self._dismissed.is_set():
                notice(f"A worker stopped ({error}). The others take over its models.")
            with self._changed:
                self._waiting.extend([job] if job else [])
                self._changed.notify_all()


def _send(pipe: IO[bytes] | None, message: Any) -> None:
    assert pipe
    pipe.write(cloudpickle.dumps(message))
    pipe.flush()


def _ask(helper: subprocess.Popen[bytes], question: Retraining | Job) -> Any:
    assert helper.stdout
    try:
        _send(helper.stdin, question)
        answer = pickle.load(helper.stdout)
    except (EOFError, BrokenPipeError, pickle.UnpicklingError):
        helper.kill()
        raise RuntimeError(f"exit status {helper.wait()}") from None
    if isinstance(answer, str):
        raise RuntimeError(answer)
    return answer


def serve() -> None:
    """Be a helper: read a retraining, then answer each job with its outcome or its error."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What a model prints must stay out of the answers.
    try:
        retraining = pickle.load(sys.stdin.buffer)
        if retraining.device.type == "cuda":
            torch.cuda.set_device(retraining.device)  # for code that says only "cuda"
        _send(answers, None)
        while True:
            _send(answers, retraining.run(pickle.load(sys.stdin.buffer)))
    except Exception as error:
        _send(answers, f"{type(error).__name__}: {error}")


def run_on_ray(retraining: Retraining, jobs: Sequence[Job], finish: Finish, address: str) -> None:
    """Call `finish` with each job's outcome. Ray gives the job of a lost worker to another."""
    with _connected(address) as ray:
        gpus = int(retraining.device.type == "cuda")
        if gpus and not ray.cluster_resources().get("GPU"):
            notice(f"The Ray cluster at {address} has no GPU yet. Waiting for one.")
        # Without max_calls=0, Ray ends a process after each job that had a GPU.
        task = ray.remote(num_cpus=1, num_gpus=gpus, max_retries=_RETRIES, max_calls=0)(_run)
        shared = ray.put(retraining)
        running = {task.remote(shared, job, _versions()): job for job in jobs}
        try:
            while running:
                (done,), _ = ray.wait(list(running))
                finish(running.pop(done), ray.get(done))
        except ray.exceptions.RayError as error:
            raise ConfigError(
                f"A job failed on the Ray cluster at {address}: {getattr(error, 'cause', error)}\n"
                "Every node needs tdahub installed. Build again to resume from what is done."
            ) from error
        finally:
            for abandoned in running:
                ray.cancel(abandoned, force=True)


def _versions() -> str:
    return f"torch {torch.__version__} and retraining format {FORMAT_VERSION}"


def _run(retraining: Retraining, job: Job, versions: str) -> list[Outcome]:
    if versions != _versions():
        raise ConfigError(f"A node has {_versions()}, but this build has {versions}.")
    # Ray shows a task only the GPU that it was given.
    return replace(retraining, device=torch.device(retraining.device.type)).run(job)


@contextmanager
def _connected(address: str) -> Iterator[ModuleType]:
    """Yield Ray, connected. A connection that the caller made is used, and left open."""
    try:
        import ray
    except ImportError:
        raise ConfigError("Building on Ray needs it: pip install 'tdahub[ray]'.") from None
    if ray.is_initialized():
        yield ray
        return
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (OSError, ValueError, RuntimeError) as error:
        raise ConfigError(
            f"Cannot reach a Ray cluster at {address}: {error} Check it with `ray status`."
        ) from error
    try:
        yield ray
    finally:
        ray.shutdown()
