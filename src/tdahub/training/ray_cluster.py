"""Jobs on a Ray cluster. Data goes out and outcomes come back through Ray, never a shared disk."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from types import ModuleType

import torch

from tdahub._progress import notice
from tdahub.errors import ConfigError
from tdahub.training.retraining import FORMAT_VERSION, Finish, Job, Outcome, Retraining

_RETRIES = 5


def run_on_ray(retraining: Retraining, jobs: Sequence[Job], finish: Finish, address: str) -> None:
    """Call `finish` with each job's outcome. Ray gives the job of a lost worker to another."""
    with _connected(address) as ray:
        gpus = int(retraining.device.type == "cuda")
        if gpus and not ray.cluster_resources().get("GPU"):
            notice(f"The Ray cluster at {address} has no GPU yet. Waiting for one.")
        task = ray.remote(num_cpus=1, num_gpus=gpus, max_retries=_RETRIES)(_run)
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
