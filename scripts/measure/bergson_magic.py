"""Time `Unrolled` against bergson's MAGIC on one tiny GPT-2, and compare their scores.

    python scripts/measure/bergson_magic.py PYTHON

PYTHON is that of a virtual environment which has bergson. Both get the same initial weights,
batches and AdamW, on the bytes of argparse.py. Each time covers training and all reverse passes.
"""

import argparse
import subprocess
import tempfile
import time
from pathlib import Path

import torch
from torch import Tensor
from transformers import GPT2Config, GPT2LMHeadModel

ROWS, WIDTH, BATCH, EPOCHS = 128, 24, 16, 4
ADAM = {"betas": (0.9, 0.999), "eps": 1e-8, "eps_root": 1e-6, "weight_decay": 0.01}
LR = 1e-3


def gpt2() -> GPT2LMHeadModel:
    sizes = {"vocab_size": 256, "n_positions": WIDTH, "n_embd": 64, "n_layer": 2, "n_head": 4}
    sizes |= dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    config = GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, tie_word_embeddings=False)
    config._attn_implementation = "eager"
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return GPT2LMHeadModel(config)


def by_tdahub(tokens: Tensor) -> tuple[Tensor, float, Tensor]:
    """Return the scores, their seconds, and the rows in the order that they were trained on."""
    import numpy as np

    from tdahub.config.training import Training
    from tdahub.data.text.examples import ANSWER, TextExamples
    from tdahub.explainers import Unrolled
    from tdahub.objectives.generation import Generation
    from tdahub.training.retraining import Retraining
    from tdahub.training.trainer import Trainer
    from tdahub.training.workers import Workers

    flat, zeros = tokens.flatten(), torch.zeros(len(tokens), dtype=torch.long)
    answers = tokens.index_fill(1, torch.tensor(0), -100).flatten()
    fields, texts = {"input_ids": flat, ANSWER: answers}, np.full((len(tokens), 2), "", object)
    every = TextExamples(fields, zeros + WIDTH, zeros, zeros.bool(), texts, 0)
    data, queries = every.subset(torch.arange(ROWS)), every.take(torch.arange(ROWS, len(tokens)))
    recipe = Training(
        optimizer="adamw", lr=LR, epochs=EPOCHS, batch_size=BATCH, optimizer_kwargs=ADAM
    )
    source = Retraining(gpt2, {}, recipe, data, data, torch.device("cpu"), objective=Generation())
    trainer, model = Trainer(lambda: source, 0, Workers(1)), gpt2()
    model.load_state_dict(trainer.main_run.end(torch.ones(ROWS)).weights)
    start = time.process_time()
    scores = Unrolled(model, data, trainer=trainer).explain(*queries)
    seconds = time.process_time() - start
    return scores, seconds, torch.cat([batch.rows for batch in trainer.main_run.batches()])


def by_bergson(
    tokens: Tensor, order: Tensor, passes: int, folder: str
) -> tuple[Tensor, float, float]:
    """Return the first queries' scores, the seconds of training, and those of one reverse pass."""
    import torchopt
    from bergson.magic import BackwardState, DataStream, Trainer
    from bergson.utils.math import weighted_causal_lm_ce
    from datasets import Dataset

    class Loss(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = gpt2()

        def forward(
            self,
            input_ids: Tensor,
            labels: Tensor,
            example_weight: Tensor | None = None,
            **_: Tensor,
        ) -> Tensor:
            logits, options = self.model(input_ids).logits, {"example_weight": example_weight}
            return weighted_causal_lm_ce(logits, labels, reduction="sum", **options) / len(labels)

    rows = {"input_ids": tokens[order].tolist(), "doc_ids": order.tolist()}
    stream, model = DataStream(Dataset.from_dict(rows), BATCH, weight_shape=(ROWS,)), Loss()
    start = time.process_time()
    trainer, state = Trainer.initialize(model, torchopt.adamw(LR, **ADAM))
    # Keeping every state is its quickest mode, since it then replays none.
    state = trainer.train(state, stream, inplace=True, save_dir=folder, save_mode="all")
    trained, scores = time.process_time(), []
    final = {name: weight.detach().clone() for name, weight in state.params.items()}
    for query in tokens[ROWS : ROWS + passes, None]:
        judge = Loss()
        judge.load_state_dict(final)
        (-judge(query, query)).backward()
        grads = {name: weight.grad for name, weight in judge.named_parameters()}
        state.detach_()
        moments = torch.utils._pytree.tree_leaves(state.opt_state)
        zeros = [
            torch.zeros_like(x) for x in moments if torch.is_tensor(x) and x.is_floating_point()
        ]
        stream.requires_grad = True
        seed = BackwardState(grads, zeros, torch.zeros_like(stream.weights))
        options = {"cleanup": False, "inplace": True, "save_mode": "all"}
        scores.append(trainer.backward(folder, stream, seed, state, **options).weight_grads)
    return torch.stack(scores).detach(), trained - start, (time.process_time() - trained) / passes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python")
    parser.add_argument("--queries", type=int, default=16)
    parser.add_argument("--passes", type=int, default=3, help="how many bergson takes")
    parser.add_argument("--bergson-in", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    torch.set_num_threads(1)
    if folder := options.bergson_in:
        given = torch.load(folder / "given.pt")
        torch.save(by_bergson(*given, str(folder / "states")), folder / "found.pt")
        return
    text = Path(argparse.__file__).read_bytes()[: (ROWS + options.queries) * WIDTH]
    tokens = torch.tensor(list(text)).view(-1, WIDTH)
    scores, ours, order = by_tdahub(tokens)
    with tempfile.TemporaryDirectory() as folder:
        torch.save((tokens, order, options.passes), f"{folder}/given.pt")
        subprocess.run([options.python, __file__, "", "--bergson-in", folder], check=True)
        expected, training, each = torch.load(f"{folder}/found.pt")
    theirs = training + each * len(scores)
    gap = (scores[: options.passes] - expected).norm() / expected.norm()
    print(
        f"{len(scores)} queries: Unrolled {ours:.1f} s; bergson {theirs:.1f} s ({training:.1f} s "
        f"and {each:.2f} s a query); {theirs / ours:.1f} times; scores differ by {gap:.1e}"
    )


if __name__ == "__main__":
    main()
