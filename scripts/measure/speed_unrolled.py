"""Time `Unrolled` against one autograd pass a query through the retained graph of the same run.

    python scripts/measure/speed_unrolled.py [--card ID] [--queries 256] [--passes 8]

Autograd's passes all cost the same, so a few are timed and scaled to the number of queries.
"""

import argparse
import time

import torch
from torch import Tensor
from torch.func import functional_call

from tdahub import Benchmark
from tdahub.explainers import Unrolled
from tdahub.training.trainer import Trainer


def by_autograd(
    bench: Benchmark, trainer: Trainer, inputs: Tensor, targets: Tensor
) -> tuple[Tensor, float, float]:
    """Return the scores, the CPU seconds to make the graph, and those of one pass."""
    run, start = trainer.main_run, time.process_time()
    weights, state = torch.ones(len(run.data), requires_grad=True), run.start()
    for batch in run.batches():
        state = run.step(state, batch, weights)
    outputs = functional_call(bench.model, dict(state.weights), inputs)
    measured, made = run.objective.measure(outputs, targets), time.process_time()
    scores = [torch.autograd.grad(value, weights, retain_graph=True)[0] for value in measured]
    return torch.stack(scores), made - start, (time.process_time() - made) / len(targets)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--card", default="digits_fixed_lds_99")
    parser.add_argument("--queries", type=int, default=256)
    parser.add_argument("--passes", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    torch.set_num_threads(1)
    bench, given = Benchmark.load_pretrained(args.card, workers=1), {}

    class Capturing(Unrolled):
        def __init__(self, trainer: Trainer, **kwargs: object) -> None:
            given.update(kwargs, trainer=trainer)

        def explain(self, test_data: Tensor, targets: Tensor) -> Tensor:
            return torch.rand(len(targets), len(bench.train_dataset))

    bench.evaluate(Capturing, max_eval_n=2)
    inputs, targets = bench.eval_dataset.take(torch.arange(args.queries))
    for _ in range(args.rounds):
        few = slice(args.passes)
        expected, graph, each = by_autograd(bench, given["trainer"], inputs[few], targets[few])
        start = time.process_time()
        scores = Unrolled(**given).explain(inputs, targets)
        ours, theirs = time.process_time() - start, graph + each * args.queries
        gap = (scores[few] - expected).norm() / expected.norm()
        print(
            f"{args.queries} queries: Unrolled {ours:.2f} s; autograd {theirs:.1f} s "
            f"({graph:.2f} s and {each:.3f} s a query); {theirs / ours:.1f} times; "
            f"scores differ by {gap:.1e}"
        )


if __name__ == "__main__":
    main()
