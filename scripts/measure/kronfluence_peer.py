"""The peer that speed_engine.py times `EKFAC` against."""

import copy
import tempfile
from typing import Any

import torch
from torch import Tensor, nn

from tdahub import explainers
from tdahub.data.text.padding import collate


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
