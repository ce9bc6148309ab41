"""Diagnostics: do attributions depend on what the model learnt, and on the query?"""

from tdahub._randomness import derive_seed
from tdahub.benchmarks.core.passes import Pass, RandomizedPass
from tdahub.benchmarks.core.registry import register_task
from tdahub.benchmarks.core.stages import Additions, Build
from tdahub.benchmarks.core.task import Task, TaskArgs
from tdahub.metrics import TaskType
from tdahub.store.tensors import save_checkpoint


@register_task
class ModelRandomizationTask(Task[TaskArgs]):
    name = TaskType.MODEL_RANDOMIZATION
    label = "rand."
    summary = "The rank correlation of attributions under trained and random weights; 0 is good."
    passes = (Pass(), RandomizedPass())
    ranked = False

    def extend(self, build: Build) -> Additions:
        # Not the training seed: the trained weights stay correlated with their starting point.
        seed = derive_seed(self.card.seed, self.name)
        lr = self.card.training.lr if self.card.training else 1.0
        path = build.folder / RandomizedPass.folder / "model.safetensors"
        save_checkpoint(path, build.architecture.random(seed), lr)
        return Additions()


@register_task
class TopKCardinalityTask(Task[TaskArgs]):
    name = TaskType.TOP_K_CARDINALITY
    label = "top-k"
    summary = "The distinct examples in all queries' top five, as a share of all those places."
    ranked = False
