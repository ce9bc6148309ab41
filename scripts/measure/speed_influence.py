"""Time EKFAC, DataInf and Influence's conjugate gradients on the MLP of speed_explainers.py.

Conjugate gradients get a few queries and 100 iterations, as each query has its own. Needs MNIST.
"""

import tempfile
from pathlib import Path

import torch
from speed_explainers import prepare, run

from tdahub.explainers import EKFAC, DataInf, Influence

CASES = [
    *((cls, {}, rows, 500) for rows in (1500, 5000, 15_000) for cls in (EKFAC, DataInf)),
    *((Influence, {"solver": "cg", "max_iterations": 100}, 5000, queries) for queries in (1, 8)),
]

if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        work = prepare("mlp", 15_000, Path(folder))
        print("| explainer | rows | queries | s | MB |")
        for cls, options, rows, queries in CASES:
            work.part(8, 1).scores(cls, options)  # imports, and whatever else happens once
            found = run(work.part(rows, queries), cls, options)
            cells = cls.__name__, rows, queries, f"{found.seconds:.2f}", f"{found.megabytes:.0f}"
            print("|", " | ".join(map(str, cells)), "|", flush=True)
