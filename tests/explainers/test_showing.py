import pytest
import torch
from bs4 import BeautifulSoup
from torch import nn
from torch.utils.data import TensorDataset
from transformers import GPT2Config, GPT2LMHeadModel

from tdahub._randomness import seeded
from tdahub.errors import ExplainerError
from tdahub.explainers import BM25, Explainer, GradDot
from tdahub.models.readers import byte_tokenizer


class ByRow(Explainer):
    def __init__(self, model, train_dataset):
        self.train_dataset = train_dataset

    def explain(self, test_data, targets):
        return torch.arange(6.0).expand(len(targets), -1).numpy()


class Letters:
    def decode(self, ids, skip_special_tokens):
        return "".join(map(chr, ids))


IMAGES = torch.rand(6, 1, 4, 4, generator=torch.Generator().manual_seed(0))
DATA = TensorDataset(IMAGES, torch.arange(6) % 2)


def captions(gallery):
    page = BeautifulSoup(gallery._repr_html_(), "html.parser")
    return [" ".join(each.get_text().split()) for each in page.select("figcaption")], page


def test_a_query_stands_beside_its_highest_and_lowest_rows():
    gallery = ByRow(None, DATA).show(IMAGES[:1], [1], k=2)
    found, page = captions(gallery)
    assert found == ["1 query 0", "1 row 5 5", "0 row 4 4", "1 row 1 1", "0 row 0 0"]
    assert len(page.select("img")) == 5
    assert "& {" in page.style.string  # The colours are set on the gallery, not on the notebook.
    assert gallery.top.tolist() == [[5, 4]]


def test_a_wrong_prediction_is_named_beside_the_target():
    model = nn.Sequential(nn.Flatten(), nn.Linear(16, 2))
    model[1].bias.data = torch.tensor([9.0, 0.0])
    explainer = GradDot(model, DATA)
    gallery = explainer.show(IMAGES[:2], [0, 1], class_names=["cat", "dog"])
    queries = [line for line in captions(gallery)[0] if "query" in line]
    assert queries == ["cat query 0", "dog, predicted cat query 1"]
    assert torch.equal(gallery.top, explainer.explain(IMAGES[:2], [0, 1]).topk(5).indices)
    assert model.training


def test_tokens_are_shown_as_a_prompt_and_its_answer_and_stay_text():
    def row(prompt, answer):
        ids = [*map(ord, prompt + answer)]
        return {"input_ids": ids, "labels": [-100] * len(prompt) + ids[len(prompt) :]}

    query = row("<b>", "x")
    explainer = BM25(nn.Module(), [row("ab", "cd"), row("<b>hi", "x")])
    inputs = {"input_ids": [query["input_ids"]]}
    gallery = explainer.show(inputs, [query["labels"]], k=1, tokenizer=Letters())
    texts = [each.get_text() for each in captions(gallery)[1].select("figure p")]
    assert texts == ["<b> → x", "<b>hi → x", "ab → cd"]
    assert repr(gallery).startswith("query 0  <b> → x\n  row 1  ")


def test_too_many_queries_are_refused_before_any_is_explained():
    with pytest.raises(ExplainerError, match="at most 2,000 examples"):
        ByRow(None, DATA).show(IMAGES.repeat(50, 1, 1, 1), torch.zeros(300))


def test_a_language_models_tokens_are_coloured_by_their_shares(monkeypatch):
    tokenizer = byte_tokenizer()
    with seeded(0):
        model = GPT2LMHeadModel(GPT2Config(vocab_size=257, n_embd=8, n_layer=1, n_head=1))
    ids = [tokenizer.encode(text) for text in ("é<b>\x1b[2Jx", "other")]
    explainer = GradDot(model, [{"input_ids": x, "labels": x} for x in ids])
    query = torch.tensor(ids[:1])
    gallery = explainer.show({"input_ids": query}, query, k=1, tokenizer=tokenizer)
    shares = explainer.explain_tokens({"input_ids": query}, query)[0]
    spans = captions(gallery)[1].select("figure")[1].select("bdi span")
    assert [span.text for span in spans][:4] == ["é", "<", "b", ">"]
    for span, share in zip(spans[1:], shares[0, 2:] / shares.abs().max(), strict=True):
        assert f"var(--{'good' if share > 0 else 'bad'}) {round(55 * abs(float(share)))}" in str(
            span
        )
    assert "48;2" not in repr(gallery)
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert "48;2;82;209;164m" in repr(gallery)
    assert "\x1b[2J" not in repr(gallery)
