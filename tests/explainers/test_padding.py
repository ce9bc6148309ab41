"""A row's score depends neither on its batch nor on its padding."""

import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy

from tdahub import Benchmark, explainers
from tdahub._randomness import seeded
from tdahub.data.text.padding import collate
from tdahub.errors import DataError, ExplainerError
from tdahub.evaluators import GenerativeEvaluator, score_all
from tdahub.explainers import GradDot
from tests.tiny_models import DECODER, word_tokenizer

ROPE = {"rope_type": "longrope", "rope_theta": 1e4}
ROPE |= {"short_factor": [1.0] * 4, "long_factor": [2.0, 8.0, 32.0, 64.0]}
END = 2


def make_model(vocabulary=20, switch=6):
    sizes = DECODER | {"vocab_size": vocabulary, "pad_token_id": None, "eos_token_id": END}
    original = {"original_max_position_embeddings": switch}
    config = transformers.Phi3Config(
        **sizes, **original, max_position_embeddings=24, rope_parameters=ROPE | original
    )
    with seeded(0):
        return transformers.Phi3ForCausalLM(config).eval()


def make_rows():
    """They are on both sides of LongRoPE's length, and their last token is masked as padding."""
    with seeded(0):
        rows = [torch.tensor([*torch.randint(3, 20, [n]), END]) for n in (3, 7, 4, 5, 6, 9)]
    return [{"input_ids": x, "attention_mask": (x != END).long(), "labels": x} for x in rows]


def batch(rows):
    return collate(
        [({k: x for k, x in row.items() if k != "labels"}, row["labels"]) for row in rows]
    )


def own_loss(model, row):
    logits = model(
        input_ids=row["input_ids"][None], attention_mask=row["attention_mask"][None]
    ).logits
    return cross_entropy(logits[0, :-1], row["labels"][1:], reduction="sum")


def gradients(model, rows):
    found = (torch.autograd.grad(own_loss(model, row), [*model.parameters()]) for row in rows)
    return torch.stack([torch.cat([part.flatten() for part in each]) for each in found])


def test_grad_dot_is_that_of_each_rows_own_loss():
    model, rows = make_model(), make_rows()
    expected = gradients(model, rows) @ gradients(model, rows).T
    found = GradDot(model, rows).explain(*batch(rows))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3 * expected.abs().max())


@pytest.mark.parametrize("name", ["DataInf", "EKFAC", "GradCos", "KernelTRAK", "Similarity"])
def test_an_explainer_gives_in_batches_what_it_gives_row_by_row(name):
    model, rows = make_model(), make_rows()
    options = {"curvature": "empirical"} if name == "EKFAC" else {}
    together = getattr(explainers, name)(model, rows, **options).explain(*batch(rows))
    apart = getattr(explainers, name)(model, rows, batch_size=1, **options)
    expected = torch.cat([apart.explain(*batch([row])) for row in rows])
    torch.testing.assert_close(together, expected, rtol=1e-2, atol=1e-2 * expected.abs().max())


def test_an_evaluator_scores_prompts_together_as_it_does_alone(tmp_path):
    vocabulary = word_tokenizer(tmp_path)["vocab_size"]
    evaluator = GenerativeEvaluator(
        make_model(vocabulary, switch=10), transformers.AutoTokenizer.from_pretrained(tmp_path)
    )
    prompts = ["the film is good " * 2 + "very " * count for count in (1, 2, 5)]
    expected = [evaluator(prompt, "dull") for prompt in prompts]
    assert score_all(evaluator, prompts, ["dull"] * 3) == pytest.approx(expected, rel=1e-4)


def build(rows, folder):
    card = {"id": "padded", "task": "top_k_cardinality", "bench_save_dir": folder}
    card["training"] = {"optimizer": "sgd", "lr": 0.1, "epochs": 1, "batch_size": 6}
    return Benchmark.train(card, model=make_model, train_dataset=rows, eval_dataset=rows)


def test_a_build_takes_the_step_of_each_rows_own_loss(tmp_path):
    model, rows = make_model(), make_rows()
    vector = torch.nn.utils.parameters_to_vector
    expected = vector(model.parameters()) - 0.1 * gradients(model, rows).mean(0)
    bench = build(rows, tmp_path)
    torch.testing.assert_close(vector(bench.model.parameters()), expected)
    losses = torch.stack([own_loss(bench.model, row) for row in rows])
    perplexity = (losses.sum() / sum(len(row["labels"]) - 1 for row in rows)).exp()
    assert bench.sanity_check()["train_perplexity"] == pytest.approx(perplexity.item(), rel=1e-4)


@pytest.mark.parametrize(
    ("mask", "labels", "message"),
    [
        ([1, 1, 0, 0], [5, 6, END, END], "labels where its attention_mask is 0"),
        ([1, 0, 1, 1], [-100, -100, 6, END], "attention_mask is 0 between its tokens"),
    ],
)
def test_rows_whose_loss_needs_their_padding_are_refused(tmp_path, mask, labels, message):
    row = {"input_ids": [5, 6, 6, END], "attention_mask": mask, "labels": labels}
    rows = [*make_rows(), {name: torch.tensor(values) for name, values in row.items()}]
    with pytest.raises(ExplainerError, match=message):
        GradDot(make_model(), rows)
    with pytest.raises(DataError, match=rf"train_dataset\[6\]. .*{message}"):
        build(rows, tmp_path)
