"""Cards that fine-tune a tiny pretrained model on rows in a file."""

import json

import torch

from tdahub import Benchmark
from tdahub.explainers import GradDot


def build(folder, pretrained, rows, data=(), card=(), **args):
    """Build an LDS card on the first 12 of `rows`, with the rest as queries."""
    path = folder / "rows.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    data = {"source": str(path), **dict(data)}
    return Benchmark.train(
        {
            "id": "tiny",
            "task": "linear_datamodeling",
            "task_args": {"subsets": 2},
            "model": {"name": "transformers", "args": {"pretrained": str(pretrained), **args}},
            "training": {"lr": 0.02, "epochs": 2, "batch_size": 12, "num_checkpoints": 2},
            "train_dataset": data | {"limit": 12},
            "eval_dataset": data | {"offset": 12},
            "bench_save_dir": str(folder / "out"),
            **dict(card),
        }
    )


def assert_is_autograd(bench, log_prob):
    """`log_prob(model, inputs, target)` takes one row, as a batch of its own."""
    model, queries = bench.model, bench.queries(3)
    weights = [weight for weight in model.parameters() if weight.requires_grad]

    def gradient(inputs, target):
        one = inputs[None] if torch.is_tensor(inputs) else {k: x[None] for k, x in inputs.items()}
        value = log_prob(model, one, torch.as_tensor(target)[None])
        grads = torch.autograd.grad(value, weights, materialize_grads=True)
        return torch.cat([grad.flatten() for grad in grads])

    rows = torch.stack([gradient(*row) for row in bench.train_dataset])
    asked = torch.stack([gradient(*bench._loaded.data.pool[row]) for row in queries.ids.tolist()])
    options = {"objective": bench._loaded.objective, "measurement": "log_prob"}
    found = GradDot(model, bench.train_dataset, **options).explain(queries.inputs, queries.targets)
    expected = asked @ rows.T
    assert (found - expected).norm() <= 1e-3 * expected.norm() > 0


def own_log_prob(model, inputs, target):
    """By transformers' own loss, which is a mean over the targets that count."""
    return -model(**inputs, labels=target).loss * (target != -100).sum()
