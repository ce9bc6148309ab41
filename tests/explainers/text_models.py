"""Tiny transformers with texts of many lengths, and their gradients by per-example autograd."""

from functools import cache
from types import SimpleNamespace

import numpy as np
import torch
import transformers as tf

from tdahub._randomness import seeded
from tdahub.data.text.examples import TextExamples

VOCABULARY = 37
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 8,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 16,
    "initializer_range": 0.3,
    "bos_token_id": 1,
    "eos_token_id": 1,
}
_WIDE = _SIZES | {"intermediate_size": 12}
MODELS = {
    "bert": lambda: tf.BertForSequenceClassification(tf.BertConfig(**_WIDE, num_labels=3)),
    "gpt2_classifier": lambda: tf.GPT2ForSequenceClassification(
        tf.GPT2Config(**_SIZES, n_inner=12, num_labels=3, pad_token_id=2)
    ),
    "gpt2": lambda: tf.GPT2LMHeadModel(tf.GPT2Config(**_SIZES, n_inner=12)),
    "llama": lambda: tf.LlamaForCausalLM(
        tf.LlamaConfig(**_WIDE, num_key_value_heads=1, tie_word_embeddings=True)
    ),
    # Its head is untied, and has a bias.
    "phi": lambda: tf.PhiForCausalLM(tf.PhiConfig(**_WIDE)),
    # No rule covers its norms' weights, and it caps its logits after the head.
    "gemma": lambda: tf.Gemma2ForCausalLM(
        tf.Gemma2Config(**_WIDE, num_key_value_heads=1, head_dim=4, final_logit_softcapping=2.0)
    ),
}


@cache
def make_text_case(name, frozen=False):
    """Return a float64 model, 13 unpadded examples and 5 queries. No test may change them."""
    with seeded(0):
        model = MODELS[name]().double().eval()
        for parameter in model.parameters():
            parameter.data += 0.1 * torch.randn_like(parameter)
        generates = model.get_output_embeddings() is not None
        items = [_item(name, generates) for _ in range(18)]
    for key, parameter in model.named_parameters():
        if frozen and any(part in key for part in ("embed", "wte", "wpe", ".0.")):
            parameter.requires_grad_(False)
    case = SimpleNamespace(model=model, data=items[5:], queries=items[:5], generates=generates)
    case.train_log_prob, case.train_measure = autograd(model, case.data)
    case.query_measure = autograd(model, case.queries)[1]
    return case


def _item(name, generates):
    length = int(torch.randint(2, 12, ()))
    inputs = {"input_ids": torch.randint(3, VOCABULARY, (length,))}
    if name == "bert":
        inputs["token_type_ids"] = (torch.arange(length) > length // 2).long()
    if not generates:
        return inputs, int(torch.randint(3, ()))
    prompt = torch.arange(length) < torch.randint(length, ())
    return inputs, inputs["input_ids"].masked_fill(prompt, -100)


def alone(model, inputs, **options):
    return model(**{name: x[None] for name, x in inputs.items()}, **options)


def autograd(model, items):
    """Return the gradients [B, P] of the log-probability, and of the default measurement."""
    parameters, found = [p for p in model.parameters() if p.requires_grad], []
    for inputs, target in items:
        log_p = alone(model, inputs).logits[0].log_softmax(-1)
        if log_p.ndim == 1:
            outputs = log_p[target], log_p[target] - (1 - log_p[target].exp()).log()
        else:
            terms = [log_p[t - 1, token] for t, token in enumerate(target) if t and token != -100]
            outputs = (sum(terms),) * 2
        for output in outputs:
            grads = torch.autograd.grad(
                output, parameters, retain_graph=True, materialize_grads=True
            )
            found.append(torch.cat([g.flatten() for g in grads]))
    return torch.stack(found[::2]), torch.stack(found[1::2])


def padded(items, side="right", width=None, pad_id=5):
    """Return a batch. The padding is an ordinary token, so only the mask tells it apart."""
    width = width or max(len(inputs["input_ids"]) for inputs, _ in items)

    def pad(values, fill):
        extra = width - len(values)
        left = {"right": 0, "left": extra, "both": extra // 2}[side]
        return torch.nn.functional.pad(values, (left, extra - left), value=fill)

    rows = [x | {"attention_mask": torch.ones_like(x["input_ids"])} for x, _ in items]
    inputs = {
        name: torch.stack([pad(row[name], pad_id * (name == "input_ids")) for row in rows])
        for name in rows[0]
    }
    targets = [pad(y, -100) if torch.is_tensor(y) else torch.tensor(y) for _, y in items]
    return inputs, torch.stack(targets)


def prepadded(items, side):
    inputs, targets = padded(items, side, 14)
    return [({name: x[i] for name, x in inputs.items()}, y) for i, y in enumerate(targets)]


def as_examples(items):
    """Return `items` as a benchmark holds them."""
    fields = {name: torch.cat([x[name] for x, _ in items]) for name in items[0][0]}
    lengths = torch.tensor([len(x["input_ids"]) for x, _ in items])
    labels = torch.tensor([0 if torch.is_tensor(y) else y for _, y in items])
    if torch.is_tensor(items[0][1]):
        fields["answer"] = torch.cat([y for _, y in items])
    return TextExamples(fields, lengths, labels, lengths < 0, np.full((len(items), 1), ""), 0)
