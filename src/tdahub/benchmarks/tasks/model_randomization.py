"""Model randomization: do attributions depend on what the model learnt?"""

from tdahub._randomness import derive_seed
from tdahub.benchmarks.benchmark import Benchmark
from tdahub.benchmarks.core.task import Build, NoArgs, Task
from tdahub.benchmarks.explain.attribution import RANDOM_CHECKPOINT
from tdahub.metrics import TaskType
from tdahub.store.tensors import save_checkpoint


class _Rules(Task[NoArgs]):
    name = TaskType.MODEL_RANDOMIZATION
    summary = "The rank correlation of attributions under trained and random weights; 0 is good."
    passes = "randomized"
    ranked = False
    kinds = ("tensors", "text", "generation")

    def extend(self, build: Build) -> None:
        # Not the training seed: the trained weights stay correlated with their starting point.
        seed = derive_seed(self.card.seed, self.name)
        lr = self.card.training.lr if self.card.training else 1.0
        save_checkpoint(build.folder / RANDOM_CHECKPOINT, build.architecture.random(seed), lr)


class ModelRandomization(Benchmark, rules=_Rules):
    """Correlates attributions with those under random weights. Near 0 is good; never ranked."""
