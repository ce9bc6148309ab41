"""Time the gradient engine on pretrained language models, beside bergson and kronfluence.

    python scripts/measure/speed_engine.py PYTHON [PART ...]

PYTHON is that of a virtual environment which has bergson. The rows have 128 tokens of WikiText, and
gradients are in the matrices of the blocks. Times are CPU seconds on one thread. The floor is the
time of one forward and backward pass of the rows in plain torch, with no weight's gradient.
"""

import argparse
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import torch
from kronfluence_peer import Kronfluence
from language_models import GPT2, REVISIONS, as_queries, as_rows, pretrained, timed, wikitext
from scipy.stats import spearmanr
from speed_lora_subset import half_subset
from torch import Tensor

from tdahub.explainers import EKFAC, Gradients

ROWS, QUERIES, LENGTH = 32, 8, 128


def by_bergson(python: str, name: str, precision: str, tokens: Tensor) -> float:
    work = {"name": name, "revision": REVISIONS[name], "precision": precision, "tokens": tokens}
    with tempfile.TemporaryDirectory() as folder:
        torch.save(work | {"rows_a_batch": 4}, given := f"{folder}/given.pt")
        command = [python, str(Path(__file__).with_name("bergson_index.py")), "time", given]
        return float(subprocess.run(command, check=True, capture_output=True).stdout.split()[-1])


def bare_passes(model: Any, tokens: Tensor) -> None:
    for rows in tokens.split(2):
        embedded = model.get_input_embeddings()(rows).requires_grad_()
        torch.autograd.grad(model(inputs_embeds=embedded, labels=rows).loss, embedded)


def index(python: str, name: str, precision: str, rows: int) -> None:
    model, tokens = pretrained(name, precision), wikitext(name, rows, LENGTH)
    print(f"{name}, {precision}, {rows} rows")
    model(tokens[:1, :2])
    with timed("  the checks at set-up"):
        gradients = Gradients(model, as_rows(tokens))
    with timed("  filling the index") as ours:
        gradients.stored(rank=16)
    if precision == "float32":
        with timed("  the floor"):
            bare_passes(model, tokens)
    theirs = by_bergson(python, name, precision, tokens)
    print(f"  bergson: {theirs:.1f} s, {theirs / ours[0]:.2f} times as long", flush=True)


def ekfac() -> None:
    model, tokens = pretrained(GPT2), wikitext(GPT2, ROWS + QUERIES, LENGTH)
    with timed("EKFAC") as ours:
        scores = EKFAC(model, as_rows(tokens[:ROWS])).explain(*as_queries(tokens[ROWS:]))
    # kronfluence knows no Conv1D, so its own example makes linear layers of them.
    for parent in list(model.modules()):
        for key, layer in parent.named_children():
            if type(layer).__name__ == "Conv1D":
                linear = torch.nn.Linear(*layer.weight.shape)
                linear.weight.data, linear.bias.data = (
                    layer.weight.data.T.contiguous(),
                    layer.bias.data,
                )
                setattr(parent, key, linear)
    with timed("kronfluence") as theirs:
        expected = Kronfluence(model, as_rows(tokens[:ROWS])).explain(as_rows(tokens[ROWS:]))
    agreement = sum(spearmanr(a, b)[0] for a, b in zip(scores, expected, strict=True)) / QUERIES
    print(
        f"  {theirs[0] / ours[0]:.2f} times as long; rank correlation {agreement:.2f}", flush=True
    )


def main() -> None:
    parts = ["float32", "bfloat16", "ekfac", "subset"]
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("python")
    parser.add_argument("parts", nargs="*", default=parts, help=", ".join(parts))
    parser.add_argument("--bfloat16-rows", type=int, default=ROWS, help="few, on a slow processor")
    options = parser.parse_args()
    for precision, rows in {"float32": ROWS, "bfloat16": options.bfloat16_rows}.items():
        for name in REVISIONS if precision in options.parts else ():
            index(options.python, name, precision, rows)
    if "ekfac" in options.parts:
        ekfac()
    for precision in ["float32", "bfloat16"] if "subset" in options.parts else []:
        print(f"One half-subset in {precision}: {half_subset(precision):.1f} s", flush=True)


if __name__ == "__main__":
    main()
