"""Features and baselines on text, and the text that is refused."""

import copy

import pytest
import torch
import transformers
from torch import nn
from torch.nn.functional import normalize

from tdahub.errors import ExplainerError
from tdahub.explainers import (
    EKFAC,
    GradDot,
    InputSimilarity,
    Random,
    RepresenterPoints,
    SameLabel,
    Similarity,
    wrappers,
)
from tests.explainers.hard_models import make_case
from tests.explainers.naive import assert_close
from tests.explainers.text_models import alone, make_text_case, padded, prepadded


def head_inputs(name, items):
    """Return [B, D]: what the head makes each example's logits from."""
    model, rows = make_text_case(name).model, []
    for inputs, target in items:
        output = alone(model.base_model, inputs)
        hidden = output.last_hidden_state[0]
        if name == "gpt2":
            rows.append(hidden[:-1][target[1:] != -100].mean(0))
        else:
            rows.append(output.pooler_output[0] if name == "bert" else hidden[-1])
    return torch.stack(rows).detach()


@pytest.mark.parametrize("name", ["bert", "gpt2", "gpt2_classifier"])
def test_similarity_compares_what_enters_the_head(name):
    case = make_text_case(name)
    queries, train = (head_inputs(name, items) for items in (case.queries, case.data))
    explainer = Similarity(case.model, prepadded(case.data, "left"), metric="dot", batch_size=4)
    assert_close(explainer.explain(*padded(case.queries, "both")), queries @ train.T)
    assert_close(explainer.self_influence(), train.square().sum(1))


@pytest.mark.parametrize(
    ("name", "layer"), [("bert", "bert.encoder.layer.0"), ("gpt2", "transformer.h.0")]
)
def test_a_named_layers_output_is_averaged_over_the_tokens(name, layer):
    case = make_text_case(name)

    def means(items):
        states = [alone(case.model, x, output_hidden_states=True).hidden_states for x, _ in items]
        return normalize(torch.cat([layers[1].mean(1) for layers in states]))

    found = Similarity(case.model, case.data, layers=layer).explain(*padded(case.queries, "left"))
    assert_close(found, means(case.queries) @ means(case.data).T)


@pytest.mark.parametrize("name", ["bert", "gpt2_classifier"])
def test_representer_points_are_those_of_the_head_alone(name):
    case = make_text_case(name)
    head = nn.Sequential(case.model.classifier if name == "bert" else case.model.score)
    labels = [label for _, label in case.data]
    plain = RepresenterPoints(head, list(zip(head_inputs(name, case.data), labels, strict=True)))
    inputs, targets = padded(case.queries, "left")
    explainer = RepresenterPoints(case.model, case.data)
    expected = plain.explain(head_inputs(name, case.queries), targets)
    assert_close(explainer.explain(inputs, targets), expected, 1e-5)
    assert_close(explainer.self_influence(), plain.self_influence(), 1e-5)


@pytest.mark.parametrize("name", ["bert", "gpt2"])
def test_a_random_row_ignores_padding_and_a_mask_that_hides_nothing(name):
    case = make_text_case(name)
    explainer = Random(None, case.data)
    whole = explainer.explain(*padded(case.queries, "left", 15, pad_id=9))
    inputs, targets = padded(case.queries[2:3])
    del inputs["attention_mask"]
    assert torch.equal(explainer.explain(inputs, targets)[0], whole[2])
    assert len(whole[:, 0].unique()) == 5
    assert torch.equal(explainer.self_influence(), explainer.explain(*padded(case.data)).diagonal())


@pytest.mark.parametrize(
    ("cls", "name", "message"),
    [
        (InputSimilarity, "bert", "hold ids. .* BM25"),
        (SameLabel, "gpt2", "has no classes"),
        (RepresenterPoints, "gpt2", "does not apply to generation"),
        *((getattr(wrappers, w), "gpt2", "one tensor") for w in ("TRAK", "Kronfluence", "Dattri")),
        (wrappers.CaptumTracInCP, "bert", "one tensor"),
    ],
)
def test_a_method_that_does_not_apply_says_why(cls, name, message):
    case = make_text_case(name)
    with pytest.raises(ExplainerError, match=message):
        cls(case.model, case.data).explain(*padded(case.queries))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x, y: (x["input_ids"], y), "dict of .B, T. tensors"),
        (lambda x, y: (x, y[:, 1:]), "expected targets"),
        (lambda x, y: (x, y[:, 0]), "Like the training set's"),
        (lambda x, y: (x, y.roll(-1, 1)), "Do not shift|no answer"),
        (lambda x, y: (x, y * 0 - 100), "Query 0 has no answer"),
        (lambda x, y: (x, y.float()), "must be integers"),
        (lambda x, y: ({"input_ids": torch.full((1, 17), 3)}, torch.full((1, 17), 3)), "is 16"),
        (lambda x, y: ({"input_ids": torch.tensor([[99, 3]])}, torch.tensor([[-100, 3]])), "is 37"),
    ],
)
def test_bad_queries_are_refused(spoil, message):
    case = make_text_case("gpt2", True)
    with pytest.raises(ExplainerError, match=message):
        GradDot(case.model, case.data).explain(*spoil(*padded(case.queries)))


def test_models_and_data_that_do_not_go_together_are_refused():
    bert, gpt2 = make_text_case("bert"), make_text_case("gpt2")
    unpadded = copy.deepcopy(make_text_case("gpt2_classifier"))
    unpadded.model.config.pad_token_id = None
    counts_padding = make_case("dict_inputs").model
    packed = {"input_ids": [3, 4, 5, 6], "position_ids": [0, 1, 0, 1], "labels": [3, 4, 5, 6]}
    ragged = [
        ({"input_ids": torch.arange(1, n), "attention_mask": torch.ones(n - 1)}, 0) for n in (2, 9)
    ]
    for model, data, message in [
        (bert.model, gpt2.data, "A classifier needs targets"),
        (gpt2.model, unpadded.data, "Expected logits"),
        (transformers.BertForMaskedLM(bert.model.config), gpt2.data, "tokens that follow"),
        (unpadded.model, unpadded.data, "config.pad_token_id"),
        (counts_padding, ragged, "padding that is not masked"),
        (gpt2.model, [(x, y * 0 - 100) for x, y in gpt2.data], "no example has a loss"),
        (gpt2.model, [x for x, _ in gpt2.data], "a dict with 'labels'"),
        (gpt2.model, [packed], "several texts are packed"),
    ]:
        with pytest.raises(ExplainerError, match=message):
            GradDot(model, data)


@pytest.mark.parametrize("cls", [GradDot, EKFAC, Similarity])
def test_inference_mode_and_an_empty_batch_work_on_text(cls):
    case = make_text_case("gpt2", True)
    inputs, targets = padded(case.queries)
    expected = cls(case.model, case.data).explain(inputs, targets)
    with torch.inference_mode():
        explainer = cls(case.model, case.data)
        assert torch.equal(explainer.explain(*padded(case.queries)), expected)
    assert explainer.explain({k: x[:0] for k, x in inputs.items()}, targets[:0]).shape == (0, 13)
