"""Each kind of model and objective, beside per-example autograd on the unpadded example."""

import copy
import re
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers as tf
from torch import nn
from torch.nn import functional as F

from tdahub import explainers
from tdahub._randomness import seeded
from tdahub.data.text.padding import collate
from tdahub.errors import ExplainerError
from tdahub.explainers import BM25, EKFAC, GradDot, Random, Similarity
from tdahub.explainers.construct import keywords
from tests.explainers.naive import assert_close

SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = SIZES | {"vocab_size": 11, "intermediate_size": 6, "pad_token_id": 0}
IMAGE = SIZES | {"image_size": 8, "patch_size": 4, "intermediate_size": 6, "num_labels": 3}
SEQ2SEQ = {"vocab_size": 11, "d_model": 8, "decoder_start_token_id": 0, "pad_token_id": 0}


def ids(row, low=2):
    return torch.randint(3, 11, (low + row * 5 % 7,))


def labelled(row):
    return {"input_ids": ids(row)}, torch.tensor(row % 3)


def answered(row):
    tokens = ids(row, 3)
    return {"input_ids": tokens}, tokens.masked_fill(torch.arange(len(tokens)) < 2, -100)


def translated(row):
    # The longest prompt and the longest answer have one length, so no shape tells them apart.
    return {"input_ids": ids(row)}, ids(3 * row + 1)


def tagged(row):
    tags = torch.randint(3, ids(row).shape)
    return {"input_ids": ids(row)}, tags.index_fill(0, torch.tensor(row % 2), -100)


def choices(row):
    mask = (torch.arange(len(ids(row))) < len(ids(row)) - torch.arange(3)[:, None] % 2).long()
    tokens = torch.stack([ids(row) for _ in range(3)])
    return {"input_ids": tokens, "attention_mask": mask}, torch.tensor(row % 3)


def pictured(row):
    return torch.randn(3, 8, 8).double(), torch.tensor(row % 3)


def llama():
    return tf.LlamaForCausalLM(tf.LlamaConfig(**TEXT, tie_word_embeddings=True))


def bert(head, **more):
    return getattr(tf, f"BertFor{head}")(
        tf.BertConfig(**TEXT, num_labels=3, max_position_embeddings=12, **more)
    )


def t5():
    config = tf.T5Config(**SEQ2SEQ, d_kv=4, d_ff=6, num_layers=1, num_heads=2)
    return tf.T5ForConditionalGeneration(config)


def bart():
    sides = {"layers": 1, "attention_heads": 2, "ffn_dim": 6}
    sizes = {f"{side}coder_{key}": n for side in ("en", "de") for key, n in sides.items()}
    config = tf.BartConfig(**SEQ2SEQ, **sizes, max_position_embeddings=12)
    return tf.BartForConditionalGeneration(config)


def lora(model, task, **more):
    return peft.get_peft_model(model, peft.LoraConfig(r=1, task_type=task, **more))


def prompted(model, task):
    return peft.get_peft_model(model, peft.PromptTuningConfig(task_type=task, num_virtual_tokens=2))


def cross_entropy(logits, target):
    return F.cross_entropy(logits, target, reduction="sum")


def next_tokens(logits, target):
    return cross_entropy(logits[-len(target) : -1], target[1:])


def logistic(logits, target):
    return F.binary_cross_entropy_with_logits(logits, target.double(), reduction="sum")


def kind(model, item, loss=cross_entropy, objective=None, slow=()):
    """`slow` names the parameters that no rule covers."""
    return SimpleNamespace(make=model, item=item, loss=loss, objective=objective, slow=slow)


SHARED = ["_token", "position_embeddings", "lambda1"]
KINDS = {
    "lora": kind(
        lambda: lora(llama(), "CAUSAL_LM", target_modules="all-linear"), answered, next_tokens
    ),
    "lora_classifier": kind(lambda: lora(bert("SequenceClassification"), "SEQ_CLS"), labelled),
    "prompt_tuning": kind(
        lambda: prompted(llama(), "CAUSAL_LM"), answered, next_tokens, slow=["prompt"]
    ),
    "t5": kind(t5, translated, slow=["relative_attention_bias"]),
    "t5_lora": kind(lambda: lora(t5(), "SEQ_2_SEQ_LM"), translated),
    "bart": kind(bart, translated),
    "multiple_choice": kind(lambda: bert("MultipleChoice"), choices, slow=["bias"]),
    "left_padding": kind(
        lambda: tf.XLNetForSequenceClassification(
            tf.XLNetConfig(vocab_size=11, d_model=8, n_layer=1, n_head=2, d_inner=6, num_labels=3)
        ),
        labelled,
        slow=["transformer"],
    ),
    "tokens": kind(lambda: bert("TokenClassification"), tagged, objective="tagging"),
    "multi_label_text": kind(
        lambda: bert("SequenceClassification"),
        lambda row: ({"input_ids": ids(row)}, torch.randint(2, (3,)).double()),
        logistic,
        "multi_label",
    ),
    "multi_label": kind(
        lambda: nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3)),
        lambda row: (torch.randn(4).double(), torch.randint(2, (3,))),
        logistic,
        "multi_label",
    ),
    "pixels": kind(
        lambda: nn.Sequential(nn.Conv2d(1, 2, 3, padding=1), nn.Tanh(), nn.Conv2d(2, 3, 1)),
        lambda row: (
            torch.randn(1, 2, 3).double(),
            torch.tensor([-100, 0, 1, 2])[torch.randint(4, (2, 3))],
        ),
        lambda logits, target: cross_entropy(logits[None], target[None]),
        "tagging",
    ),
    "vit": kind(lambda: tf.ViTForImageClassification(tf.ViTConfig(**IMAGE)), pictured, slow=SHARED),
    "dinov2": kind(
        lambda: tf.Dinov2ForImageClassification(tf.Dinov2Config(**IMAGE)), pictured, slow=SHARED
    ),
    "resnet": kind(
        lambda: tf.ResNetForImageClassification(
            tf.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], num_labels=3)
        ),
        pictured,
    ),
}


@cache
def case(name):
    """Return a float64 model, 7 examples, and minus their losses' gradients [7, P]."""
    chosen, rows = KINDS[name], []
    with seeded(0):
        model = chosen.make().double().eval()
        for parameter in model.parameters():
            parameter.data += 0.3 * torch.randn_like(parameter)
        data = [chosen.item(row) for row in range(7)]
    parameters = [p for p in model.parameters() if p.requires_grad]
    for inputs, target in data:
        if isinstance(inputs, dict):
            more = {"labels": target[None]} if chosen.item is translated else {}
            outputs = model(**{k: x[None] for k, x in inputs.items()}, **more)
        else:
            outputs = model(inputs[None])
        loss = chosen.loss(getattr(outputs, "logits", outputs)[0], target)
        grads = torch.autograd.grad(-loss, parameters, materialize_grads=True)
        rows.append(torch.cat([g.flatten() for g in grads]))
    options = {"objective": chosen.objective, "measurement": "log_prob"}
    return SimpleNamespace(model=model, data=data, gradients=torch.stack(rows), options=options)


@pytest.mark.parametrize("name", KINDS)
def test_grad_dot_equals_autograd(name):
    c = case(name)
    explainer, expected = GradDot(c.model, c.data, **c.options), c.gradients @ c.gradients.T
    assert_close(explainer.explain(*collate(c.data)), expected, 1e-4)
    assert_close(explainer.self_influence(), expected.diagonal(), 1e-4)
    slow = explainer.gradients.network.parameters.keys() - explainer.gradients.engine._ruled
    assert not [key for key in slow if not any(part in key for part in KINDS[name].slow)]


@pytest.mark.parametrize(
    "name", ["prompt_tuning", "t5_lora", "multiple_choice", "tokens", "pixels"]
)
@pytest.mark.parametrize("cls", [EKFAC, Similarity])
def test_curvature_and_features_do_not_depend_on_the_batch(cls, name):
    c = case(name)
    options = c.options if cls is not Similarity else {"layers": "1"} if name == "pixels" else {}
    together = cls(c.model, c.data, **options).explain(*collate(c.data))
    alone = cls(c.model, c.data, batch_size=1, **options).explain(*collate(c.data[3:4]))
    assert_close(alone, together[3:4], 1e-4)


@pytest.mark.parametrize("batch_size", [1, 2, None])
@pytest.mark.parametrize("side", ["encoder", "decoder"])
def test_ekfacs_basis_counts_every_real_token_of_an_encoder_decoder(side, batch_size):
    c = case("t5")
    model, seen = copy.deepcopy(c.model).requires_grad_(False), []
    layer = getattr(model, side).block[0].layer[0].SelfAttention.q.requires_grad_()
    with layer.register_forward_pre_hook(lambda _, args: seen.append(args[0][0])):
        for inputs, target in c.data:
            model(inputs["input_ids"][None], labels=target[None])
    tokens = torch.cat(seen)
    (fitted,) = EKFAC(model, c.data, batch_size=batch_size, **c.options)._fit.layers.values()
    expected = torch.linalg.eigh(tokens.T @ tokens).eigenvectors
    assert_close(fitted.bases[1].tensors[0].abs(), expected.abs(), 1e-4)


class ReadsTheLast(nn.Module):
    """Wants its padding on the left, and has a layer with one position fewer than the mask."""

    def __init__(self):
        super().__init__()
        self.embedding, self.context = nn.Embedding(11, 3), nn.Linear(3, 3)

    def forward(self, input_ids, attention_mask=None):
        mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        tokens = self.embedding(input_ids)
        return tokens[:, -1] + (self.context(tokens[:, :-1]).tanh() * mask[:, :-1, None]).sum(1)


def test_ekfacs_basis_leaves_out_padding_on_the_left():
    with seeded(0):
        model, data = ReadsTheLast().double(), [labelled(row) for row in range(7)]
    together = EKFAC(model, data).explain(*collate(data))
    assert_close(EKFAC(model, data, batch_size=1).explain(*collate(data)), together)


@pytest.mark.parametrize("name", ["t5", "multiple_choice", "tokens"])
@pytest.mark.parametrize("cls", [BM25, Random])
def test_the_baselines_ignore_padding(cls, name):
    c = case(name)
    explainer = cls(c.model, c.data)
    alone = torch.cat([explainer.explain(*collate([item])) for item in c.data])
    assert torch.equal(alone, explainer.explain(*collate(c.data)))


def test_bm25_reads_an_encoder_decoders_answer():
    data = [({"input_ids": torch.tensor([3])}, torch.tensor([n])) for n in (4, 5, 6)]
    scores = BM25(case("t5").model, data).explain(*collate(data))
    assert scores.argmax(1).tolist() == [0, 1, 2]


# The kind that stands for each row of the manual's table.
ROWS = [
    "vit",
    "resnet",
    "multi_label",
    "pixels",
    "lora_classifier",
    "multi_label_text",
    "multiple_choice",
    "tokens",
    "lora",
    "t5_lora",
]


@pytest.mark.parametrize("name", ROWS)
def test_the_manuals_table_says_what_works(name):
    page = (Path(__file__).parents[2] / "docs/reference/explainers.md").read_text()
    table = page.partition("## What works with which model")[2].split("\n\n")[1]
    header, _, *rows = (line.split("|")[2:-1] for line in table.splitlines())
    c, cells = case(name), dict(zip(ROWS, rows, strict=True))[name]
    for methods, cell in zip(header, map(str.strip, cells), strict=True):
        if cell == "from a card":  # which takes a training run
            continue
        for method, solver in re.findall(r'`(\w+)(?:\(solver="(\w+)"\))?`', methods):
            cls = getattr(explainers, method)
            options = {k: x for k, x in c.options.items() if k in keywords(cls)[0]}
            options |= {"solver": solver, "tolerance": 0.1} if solver else {}
            options |= {"layers": "1"} if cell == "with `layers`" else {}
            if cell == "no":
                with pytest.raises(ExplainerError):
                    cls(c.model, c.data[:4], **options).explain(*collate(c.data[:1]))
            else:
                scores = cls(c.model, c.data[:4], **options).explain(*collate(c.data[:1]))
                assert scores.isfinite().all()
                assert scores.any()


@pytest.mark.parametrize("name", ["multi_label", "pixels"])
def test_random_roots_have_autograds_hessian_on_average(name):
    c = case(name)
    derivatives = GradDot(c.model, c.data, **c.options).gradients.derivatives
    inputs, targets = collate(c.data[:1])
    outputs = c.model(inputs).detach()
    size = outputs.numel()
    hessian = torch.autograd.functional.hessian(
        lambda z: KINDS[name].loss(z[0], targets[0]), outputs
    )
    # The roots are linear in the signs, so unit vectors give their covariance exactly.
    repeated = outputs.flatten(1).repeat(size, 1), targets.expand(size, *targets.shape[1:])
    roots = derivatives.random_hessian_factor(*repeated, torch.eye(size).double())
    torch.testing.assert_close(roots.T @ roots, hessian.view(size, size))


def test_a_merged_adapter_is_refused_although_the_head_has_gradients():
    c = case("lora_classifier")
    model = copy.deepcopy(c.model)
    model.merge_adapter()
    with pytest.raises(ExplainerError, match="unmerge_adapter"):
        GradDot(model, c.data)


def test_dora_is_refused_as_peft_detaches_a_part_of_its_gradient():
    model = lora(llama(), "CAUSAL_LM", use_dora=True)
    with pytest.raises(ExplainerError, match="DoRA"):
        GradDot(model, [answered(row) for row in range(4)])
