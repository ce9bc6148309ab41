"""Time the scoring of counterfactual removal on digits, beside a plain PyTorch loop.

    python scripts/measure/speed_removal.py [--queries 100]

Both train the same models on one thread, from an empty cache, and the times are CPU seconds. The
script also prints how far their scores are apart.
"""

import argparse
import os
import tempfile
import time

import torch
from torch import Tensor, nn

from tdahub import Benchmark
from tdahub._randomness import derive_seed, permutation, seeded
from tdahub.benchmarks.core.rows import Queries
from tdahub.explainers import EKFAC
from tdahub.models.architectures import MLP


def plain_margins(bench: Benchmark, keep: Tensor, queries: Queries) -> Tensor:
    """Train the card's model with the rows of `keep` at weight 1, and return ``[Q]`` margins."""
    card, recipe = bench.config, bench.config.training
    inputs, labels = bench.train_dataset.take(torch.arange(len(keep)))
    with seeded(derive_seed(card.seed, "model")):
        model = MLP(**card.model.args)
    optimizer = torch.optim.SGD(model.parameters(), recipe.lr, **recipe.optimizer_kwargs)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, recipe.epochs)
    for epoch in range(1, recipe.epochs + 1):
        for rows in permutation(len(keep), card.seed, "order", epoch).split(recipe.batch_size):
            optimizer.zero_grad()
            losses = nn.functional.cross_entropy(
                model(inputs[rows]), labels[rows], reduction="none"
            )
            (losses * keep[rows]).mean().backward()
            optimizer.step()
        schedule.step()
    with torch.no_grad():
        logits, targets = model(queries.inputs), queries.targets[:, None]
        return logits.gather(1, targets)[:, 0] - logits.scatter(1, targets, -torch.inf).logsumexp(1)


def plain_score(bench: Benchmark, queries: Queries, attributions: Tensor) -> float:
    everything = torch.ones(attributions.shape[1])
    before, falls = plain_margins(bench, everything, queries), []
    for query, row in enumerate(attributions):
        for k in bench.config.task_args["k"]:
            keep = everything.index_fill(0, row.topk(k).indices, 0)
            falls.append(before[query] - plain_margins(bench, keep, queries)[query])
    return torch.stack(falls).mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--queries", type=int, default=100)
    count = parser.parse_args().queries
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as home:
        os.environ["TDAHUB_HOME"] = home
        bench = Benchmark.load_pretrained("digits_counterfactual_removal", workers=1)
        queries = bench.queries(count)
        explainer = EKFAC(bench.model, bench.train_dataset)
        attributions = explainer.explain(queries.inputs, queries.targets)
        start = time.process_time()
        ours = bench.score(attributions, count)["score"]
        middle = time.process_time()
        plain = plain_score(bench, queries, attributions)
        seconds, plain_seconds = middle - start, time.process_time() - middle
    print(f"tdahub:     {seconds:6.1f} s, score {ours:.5f}, with its random removals")
    print(f"plain loop: {plain_seconds:6.1f} s, score {plain:.5f}")
    print(f"{plain_seconds / seconds:.1f} times as fast")


if __name__ == "__main__":
    main()
