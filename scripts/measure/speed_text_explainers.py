"""Time the native explainers on pretrained transformers, beside a per-example autograd loop.

    python scripts/measure/speed_text_explainers.py [CASE ...] [-e CLASS ...] [--rows N]
        [--queries Q]

Times and memory are taken as in speed_explainers.py; memory includes the explainer's own copy of
the trainable weights. Error is the largest difference from the loop, as a share of the row's
largest score. The texts are SST-2's. A language model predicts every token of a training row, and
the last word of a query. `-e Kronfluence` is for the LoRA case.
Downloads all-MiniLM-L6-v2, distilgpt2 and SmolLM2-135M-Instruct.
"""

import argparse
import copy
import tempfile
from dataclasses import dataclass
from typing import Any

import numpy as np
import peft
import torch
import transformers
from speed_explainers import agreement, run
from torch import Tensor, nn

from tdahub import explainers
from tdahub.config.dataset import DatasetSpec
from tdahub.data.sources import read_source
from tdahub.data.table import Table
from tdahub.data.text.examples import TextExamples
from tdahub.data.text.padding import collate
from tdahub.data.tokenizing import tokenize
from tdahub.models.layers import blocks_of, embedding_layers

MINILM = ("sentence-transformers/all-MiniLM-L6-v2", "1110a243fdf4706b3f48f1d95db1a4f5529b4d41")
GPT2 = ("distilbert/distilgpt2", "2290a62682d06624634c1f46a6ad5be0f47f38aa")
INSTRUCT = ("HuggingFaceTB/SmolLM2-135M-Instruct", "12fd25f77366fa6b3b4b768ec3050bf629380bac")
# The model, what is trainable (a number of top blocks, or None for everything), rows and queries.
CASES = {
    "minilm_top_1": (MINILM, 1, 500, 100),
    "minilm_top_2": (MINILM, 2, 500, 100),
    "gpt2_top_1": (GPT2, 1, 150, 50),
    "gpt2_all": (GPT2, None, 64, 8),
    "smollm2_all": (INSTRUCT, None, 12, 4),
    "smollm2_lora": (INSTRUCT, "lora", 128, 32),
}


class Loop(explainers.Explainer):
    """GradDot as it is usually written: one backward pass an example, and whole gradients."""

    def _gradients(self, model: nn.Module, items: list[Any]) -> Tensor:
        parameters = [p for p in model.parameters() if p.requires_grad]
        found = torch.empty(len(items), sum(p.numel() for p in parameters))
        for row, (inputs, target) in zip(found, items, strict=True):
            logits = model(**{name: x[None] for name, x in inputs.items()}).logits[0]
            z, y = (logits[:-1], target[1:]) if logits.ndim == 2 else (logits, torch.tensor(target))
            log_prob = -nn.functional.cross_entropy(z, y, reduction="sum")
            torch.cat([g.flatten() for g in torch.autograd.grad(log_prob, parameters)], out=row)
        return found

    def explain(self, test_data: Any, targets: Any = None) -> Tensor:
        model, items = copy.deepcopy(self.model), list(self.train_dataset)
        queries = self._gradients(model, list(test_data))
        size = max(1, 2**28 // queries[0].nbytes)
        chunks = (items[start : start + size] for start in range(0, len(items), size))
        return torch.cat([queries @ self._gradients(model, chunk).T for chunk in chunks], 1)


class Kronfluence(explainers.Explainer):
    """kronfluence's own EK-FAC on a language model's trainable layers, with its defaults."""

    size = 8

    def explain(self, test_data: Any, targets: Any = None) -> Tensor:
        import kronfluence
        from kronfluence.utils.dataset import DataLoaderKwargs

        model = copy.deepcopy(self.model)
        linears = (x for x in model.named_modules() if isinstance(x[1], nn.Linear))
        tracked = [name for name, module in linears if module.weight.requires_grad]

        class Task(kronfluence.Task):
            def compute_train_loss(self, batch: Any, model: Any, sample: bool = False) -> Tensor:
                inputs, labels = batch[0], batch[1][:, 1:]
                logits, tokens = model(**inputs).logits[:, :-1][labels >= 0], labels[labels >= 0]
                if sample:
                    tokens = torch.multinomial(logits.detach().softmax(1), 1)[:, 0]
                return nn.functional.cross_entropy(logits, tokens, reduction="sum")

            def compute_measurement(self, batch: Any, model: Any) -> Tensor:
                return self.compute_train_loss(batch, model)

            def get_influence_tracked_modules(self) -> list[str]:
                return tracked

            def get_attention_mask(self, batch: Any) -> Tensor:
                return batch[0].get("attention_mask")

        # It gets the rows by length too, so that it pads as little.
        rows, queries = (list(map(_pair, each)) for each in (self.train_dataset, test_data))
        task, order = Task(), torch.tensor([len(target) for _, target in rows]).argsort()
        train = [rows[row] for row in order]
        with tempfile.TemporaryDirectory() as folder:
            model = kronfluence.prepare_model(model, task)
            analyzer = kronfluence.Analyzer("a", model, task, cpu=True, output_dir=folder)
            analyzer.set_dataloader_kwargs(DataLoaderKwargs(collate_fn=collate))
            analyzer.fit_all_factors("f", train, self.size)
            analyzer.compute_pairwise_scores("s", "f", queries, train, len(queries), self.size)
            return analyzer.load_pairwise_scores("s")["all_modules"][:, order.argsort()]


def _pair(row: Any) -> Any:
    return ({"input_ids": row["input_ids"]}, row["labels"]) if isinstance(row, dict) else row


PEERS = {"Loop": Loop, "Kronfluence": Kronfluence}


@dataclass(frozen=True)
class Work:
    model: nn.Module
    train: TextExamples
    queries: TextExamples

    def scores(self, cls: type, options: dict[str, Any]) -> list[Tensor]:
        if cls in PEERS.values():
            return [cls(self.model, self.train).explain(self.queries)]
        if cls is not explainers.Similarity:
            options = {"measurement": "log_prob", **options}
        queries = self.queries.take(torch.arange(len(self.queries)))
        return [cls(self.model, self.train, **options).explain(*queries)]


def texts(split: str, limit: int, tokenizer: Any, generation: bool) -> TextExamples:
    spec = DatasetSpec.model_validate({"source": "SetFit/sst2", "split": split, "limit": limit})
    table = read_source(spec, kind="text")[0]
    assert table.texts is not None
    if generation:
        pairs = [
            ("", text) if split == "train" else text.rstrip(" .").rpartition(" ")[::2]
            for (text,) in table.texts
        ]
        table = Table(table.inputs, table.labels, np.array(pairs, dtype=object))
    return tokenize(table, tokenizer, generation=generation, where=split)


def prepare(case: str, rows: int | None, queries: int | None) -> Work:
    (name, revision), top, usual_rows, usual_queries = CASES[case]
    generation = name != MINILM[0]
    kind: Any = getattr(
        transformers, "AutoModelFor" + ("CausalLM" if generation else "SequenceClassification")
    )
    torch.manual_seed(0)
    model = kind.from_pretrained(name, revision=revision, dtype=torch.float32).eval()
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()  # mapped from the file, it would count as a rise
    if top == "lora":
        # Random adapters on both sides, as a trained one has. By default they are on q and v.
        config = peft.LoraConfig(r=8, task_type="CAUSAL_LM", init_lora_weights="gaussian")
        model = peft.get_peft_model(model, config).eval()
        for key, parameter in model.named_parameters():
            if "lora_B" in key:
                nn.init.normal_(parameter, std=0.002)
    elif top is not None:
        for module in (*embedding_layers(model), *blocks_of(model)[:-top]):
            module.requires_grad_(False)
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name, revision=revision)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return Work(
        model,
        texts("train", rows or usual_rows, tokenizer, generation),
        texts("validation", queries or usual_queries, tokenizer, generation),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("-e", "--explainer", action="append", help="by default, GradDot and Loop")
    parser.add_argument("--rows", type=int)
    parser.add_argument("--queries", type=int)
    parser.add_argument("--memory-gb", type=float)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for case in arguments.cases:
        work: Any = prepare(case, arguments.rows, arguments.queries)
        print(f"{case}: {len(work.train)} rows, {len(work.queries)} queries", flush=True)
        runs = {}
        for name in arguments.explainer or ["GradDot", "Loop"]:
            cls = PEERS.get(name) or getattr(explainers, name)
            runs[name] = found = run(work, cls, {"memory_gb": arguments.memory_gb})
            print(f"  {name}: {found.seconds:.1f} s, {found.megabytes:.0f} MB", flush=True)
        if {"GradDot", "Loop"} <= runs.keys():
            ours, loop = runs["GradDot"], runs["Loop"]
            error = (abs(ours.rows - loop.rows).max(1) / abs(loop.rows).max(1)).max()
            print(f"  ratio {loop.seconds / ours.seconds:.1f}, error {error:.0e}", flush=True)
        if {"EKFAC", "Kronfluence"} <= runs.keys():
            print(f"  rank correlation {agreement(runs['EKFAC'], runs['Kronfluence']):.2f}")


if __name__ == "__main__":
    main()
