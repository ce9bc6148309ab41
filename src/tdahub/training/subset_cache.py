"""Finished jobs on disk, outside any bundle."""

from pathlib import Path

import torch
from torch import Tensor

from tdahub.config.settings import home
from tdahub.errors import IntegrityError
from tdahub.store.tensors import hash_tensors, load_tensors, save_tensors
from tdahub.training.retraining import Job, Outcome


def shared_cache_root() -> Path:
    return home() / "subsets"


class SubsetCache:
    """One file a job under `root`, named by a retraining's `identity` and the masks and seeds."""

    def __init__(self, root: Path, identity: str, probe: Tensor) -> None:
        self._probe = probe
        self.folder = root / identity[:32]

    def path(self, job: Job) -> Path:
        name = hash_tensors({"masks": job.masks, "seeds": torch.tensor(job.seeds)})
        return self.folder / f"{name[:32]}{'-fixed' * job.fixed}.safetensors"

    def write(self, job: Job, outcome: Outcome) -> None:
        tensors = {"logits": outcome.logits, "converged": outcome.converged, "probe": self._probe}
        if outcome.processor:
            tensors["processor"] = torch.tensor(list(outcome.processor.encode()), dtype=torch.uint8)
        for member, weights in enumerate(outcome.weights):
            tensors |= {f"{member}/{name}": tensor for name, tensor in weights.items()}
        save_tensors(self.path(job), tensors | {"sha256": _digest(tensors)})

    def read(self, job: Job) -> Outcome | None:
        """Return the job's outcome, or None if it is missing, damaged, stale or lacks weights."""
        try:
            tensors = load_tensors(self.path(job))
        except IntegrityError:
            return None
        if not torch.equal(tensors.pop("sha256", torch.empty(0)), _digest(tensors)):
            return None
        probe = tensors.pop("probe", torch.empty(0))
        if probe.shape != self._probe.shape or not probe.allclose(self._probe, 1e-4, 1e-5, True):
            return None
        logits, converged = tensors.pop("logits"), tensors.pop("converged")
        processor = bytes(tensors.pop("processor", torch.empty(0)).tolist()).decode()
        if not job.keep_weights:
            return Outcome(logits, converged, [], processor)
        weights: list[dict[str, Tensor]] = [{} for _ in job.seeds]
        for key, tensor in tensors.items():
            member, _, name = key.partition("/")
            weights[int(member)][name] = tensor
        return Outcome(logits, converged, weights, processor) if tensors else None


def _digest(tensors: dict[str, Tensor]) -> Tensor:
    return torch.tensor(list(bytes.fromhex(hash_tensors(tensors))), dtype=torch.uint8)
