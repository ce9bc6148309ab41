import pytest
import torch
import transformers

from tdahub._randomness import seeded
from tdahub.data.text.padding import collate, right_padded
from tdahub.errors import DataError
from tdahub.models.calling import logits_of
from tdahub.models.generation import after_start, answer_log_probs

PROMPTS, ANSWERS = ([5, 6, 7], [8, 9], [4]), ([3, 2], [7, 8, 2], [2])
SIZES = {"vocab_size": 12, "d_model": 8, "decoder_start_token_id": 2}
LAYERS = {"layers": 1, "ffn_dim": 8, "attention_heads": 2}
BART = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in LAYERS.items()}
ENCODER_DECODERS = {
    "t5": {"d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2},
    "bart": BART,
    "m2m_100": BART,
}


def encoder_decoder(kind):
    config = transformers.AutoConfig.for_model(kind, **SIZES, **ENCODER_DECODERS[kind])
    with seeded(0):
        return transformers.AutoModelForSeq2SeqLM.from_config(config).eval()


@pytest.mark.parametrize("kind", ENCODER_DECODERS)
def test_an_encoder_decoders_log_probability_is_that_of_its_own_loss(kind):
    model, pairs = encoder_decoder(kind), list(zip(PROMPTS, ANSWERS, strict=True))
    inputs, targets = collate([({"input_ids": x}, y) for x, y in pairs], model.config.pad_token_id)
    expected = [-len(y) * model(torch.tensor([x]), labels=torch.tensor([y])).loss for x, y in pairs]
    for form in (targets, after_start(model, targets)):
        torch.testing.assert_close(answer_log_probs(model, inputs, form), torch.stack(expected))


def test_a_log_probability_taken_in_pieces_has_autograds_two_derivatives(monkeypatch):
    monkeypatch.setattr("tdahub.models.generation._CPU_LOGITS", 2 * 12)
    with seeded(0):
        model, tokens = torch.nn.Embedding(12, 12).double(), torch.randint(12, (2, 5))
    targets = tokens.where(torch.arange(5) >= torch.tensor([[1], [2]]), -100)

    def plain(model, tokens, targets):
        logits = model(tokens)[:, :-1].mT
        return -torch.nn.functional.cross_entropy(logits, targets[:, 1:], reduction="none").sum(1)

    def derivatives(log_probs):
        value = log_probs(model, tokens, targets) @ torch.tensor([1, -3.0]).double()
        (first,) = torch.autograd.grad(value, model.weight, retain_graph=True)
        (again,) = torch.autograd.grad(value, model.weight, create_graph=True)
        return value, first, again, *torch.autograd.grad(again.square().sum(), model.weight)

    torch.testing.assert_close(derivatives(answer_log_probs), derivatives(plain))


def test_an_encoder_decoders_answers_that_are_padded_on_the_left_are_refused():
    targets = torch.tensor([[-100, 3], [4, 5]])
    with pytest.raises(DataError, match="Pad them on the right"):
        answer_log_probs(encoder_decoder("t5"), torch.ones(2, 2).long(), targets)


def test_padded_choices_give_the_logits_of_each_row_alone():
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=12, initializer_range=0.5, **sizes)
    with seeded(0):
        model = transformers.BertForMultipleChoice(config).eval()
        rows = [torch.randint(1, 12, (3, length)) for length in (2, 4)]
    inputs, _ = collate([({"input_ids": row}, 0) for row in rows])
    expected = torch.cat([model(row[None]).logits for row in rows])
    torch.testing.assert_close(logits_of(model, inputs), expected)
    left = {
        name: torch.stack([x[0].roll(2, 1), x[1]]) for name, x in inputs.items()
    }  # padded on the left
    torch.testing.assert_close(logits_of(model, right_padded(left)[0]), expected)
