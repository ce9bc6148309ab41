"""Run the card gpt2_wikitext_lds on a CPU, with a stand-in for its model and its training rows.

The queries and the truth are the card's own. The model is a tiny GPT-2 with the real tokenizer, and
it trains on 4,656 short rows of the test split. So the LDS means nothing, and should be near 0. The
correlation of its measurements with the published outcomes shows that the queries are in order.
"""

import json
import tempfile
from pathlib import Path

import torch
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

from tdahub import Benchmark
from tdahub.config.builtin import builtin_cards
from tdahub.config.documents import read_yaml
from tdahub.explainers import GradDot


def main() -> None:
    card = read_yaml(builtin_cards()["gpt2_wikitext_lds"])
    args = card["model"]["args"]
    tokenizer = AutoTokenizer.from_pretrained(args["pretrained"], revision=args.pop("revision"))
    with tempfile.TemporaryDirectory() as folder:
        args["pretrained"] = str(Path(folder, "tiny"))
        torch.manual_seed(0)
        GPT2LMHeadModel(GPT2Config(n_embd=16, n_layer=1, n_head=1)).save_pretrained(
            args["pretrained"]
        )
        tokenizer.save_pretrained(args["pretrained"])
        card["train_dataset"] |= {"split": "test", "blocks": {"size": 6}, "limit": 4656}
        card["training"] |= {"lr": 0.03, "epochs": 1, "batch_size": 32}
        bench = Benchmark.train(card | {"bench_save_dir": folder})
        figures = json.loads((bench.path / "evidence.json").read_text())["imported_truth"]
        print(f"{len(bench.train_dataset):,} rows and {len(bench.eval_dataset)} queries: {figures}")
        print(bench.evaluate(GradDot, max_eval_n=10))


if __name__ == "__main__":
    main()
