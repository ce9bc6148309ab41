"""EKFAC on a language model's adapters, beside kronfluence itself, as no wrapper takes text."""

import copy

import pytest
import torch
from torch import nn

from tdahub.data.text.padding import collate
from tdahub.explainers import EKFAC
from tests.explainers.naive import assert_close
from tests.explainers.test_model_kinds import case


def by_kronfluence(model, train, queries, damping, folder, *, empirical):
    """Return its scores. Its curvature is a mean over the rows, and `damping` is absolute."""
    import kronfluence
    from kronfluence.utils.dataset import DataLoaderKwargs
    from kronfluence.utils.state import State

    linears = (x for x in model.named_modules() if isinstance(x[1], nn.Linear))
    tracked = [name for name, module in linears if module.weight.requires_grad]

    class Task(kronfluence.Task):
        def compute_train_loss(self, batch, model, sample=False):
            labels = batch[1][:, 1:]
            logits, tokens = model(**batch[0]).logits[:, :-1][labels >= 0], labels[labels >= 0]
            if sample:
                tokens = torch.multinomial(logits.detach().softmax(1), 1)[:, 0]
            return nn.functional.cross_entropy(logits, tokens, reduction="sum")

        def compute_measurement(self, batch, model):
            return self.compute_train_loss(batch, model)

        def get_influence_tracked_modules(self):
            return tracked

        def get_attention_mask(self, batch):
            return batch[0].get("attention_mask")

    State._reset_state()
    task = Task()
    model = kronfluence.prepare_model(copy.deepcopy(model), task)
    analyzer = kronfluence.Analyzer(
        "a", model, task, cpu=True, disable_tqdm=True, output_dir=str(folder)
    )
    analyzer.set_dataloader_kwargs(DataLoaderKwargs(collate_fn=collate))
    factors = kronfluence.FactorArguments(use_empirical_fisher=empirical)
    analyzer.fit_all_factors("f", train, len(train), factor_args=factors)
    options = kronfluence.ScoreArguments(damping_factor=damping)
    analyzer.compute_pairwise_scores(
        "s", "f", queries, train, len(queries), len(train), score_args=options
    )
    return analyzer.load_pairwise_scores("s")["all_modules"]


@pytest.mark.filterwarnings("ignore:.*GradScaler")
def test_ekfac_on_lora_is_kronfluences_at_the_same_damping_and_labels(tmp_path):
    c = case("lora")
    damping = 0.3 * c.gradients.square().mean().item()
    theirs = by_kronfluence(c.model, c.data, c.data, damping, tmp_path, empirical=True)
    ours = EKFAC(c.model, c.data, curvature="empirical", damping=0.3).explain(*collate(c.data))
    assert_close(ours, theirs.double() / len(c.data), 1e-3)
