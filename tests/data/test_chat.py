import json
from datetime import date

import pytest
import torch
from transformers import AutoTokenizer

from tdahub.data.table import Table
from tdahub.data.text.chat import conversation, rendered
from tdahub.data.text.tokenizing import tokenize
from tdahub.errors import ConfigError, DataError
from tests.tiny_models import CHAT_TEMPLATE, word_tokenizer

TURNS = {"system": "a film", "user": "good", "assistant": " good \n"}
MESSAGES = [{"role": role, "content": text} for role, text in TURNS.items()]
MESSAGES += [{"role": "user", "content": "the plot"}, {"role": "assistant", "content": "very dull"}]


@pytest.fixture
def tokenizer(tmp_path):
    word_tokenizer(tmp_path)
    return AutoTokenizer.from_pretrained(tmp_path)


def row(tokenizer, *texts, **options):
    table = Table.of_texts([texts], torch.zeros(1))
    inputs, targets = tokenize(table, tokenizer, generation=True, where="here", **options)[0]
    return inputs["input_ids"].tolist(), targets


def test_the_answer_is_what_transformers_marks_as_the_assistants(tokenizer):
    ids, targets = row(tokenizer, conversation(MESSAGES, ""))
    turn = "{{ m.content | trim }}<|im_end|>"
    marked = f"{{% if m.role == 'assistant' %}}{{% generation %}}{turn}{{% endgeneration %}}"
    template = CHAT_TEMPLATE.replace(turn, f"{marked}{{% else %}}{turn}{{% endif %}}")
    expected = tokenizer.apply_chat_template(
        MESSAGES, chat_template=template, return_assistant_tokens_mask=True
    )
    assert ids == expected["input_ids"]
    assert (targets != -100).tolist() == [bool(flag) for flag in expected["assistant_masks"]]


def test_a_template_may_write_the_last_turn_otherwise_and_todays_date_is_fixed(tokenizer):
    last = "{% if loop.last %}think {% endif %}{{ m.content"
    tokenizer.chat_template = "{{ strftime_now('%F') }}" + CHAT_TEMPLATE.replace(
        "{{ m.content", last
    )
    text, spans = rendered(conversation(MESSAGES, ""), tokenizer)
    assert [text[start:end] for start, end in spans] == ["good", "very dull"]
    assert str(date.today()) not in text


def test_a_long_conversation_loses_its_start_and_keeps_its_first_answer(tokenizer):
    tokenizer.model_max_length = 4
    ids, targets = row(tokenizer, conversation(MESSAGES, ""))
    assert tokenizer.decode(ids) == "<|im_start|> assistant good <|im_end|>"
    assert targets.tolist() == [-100, -100, *ids[2:]]


def test_a_template_applied_by_hand_gives_the_templates_tokens_when_asked(tokenizer):
    prompt = "<|im_start|>user\ngood<|im_end|>\n<|im_start|>assistant\n"
    texts = (prompt, "good<|im_end|>")
    expected = tokenizer.apply_chat_template(MESSAGES[1:3])["input_ids"]
    assert row(tokenizer, *texts, special_tokens=True)[0] == expected
    assert tokenizer.eos_token_id not in row(tokenizer, *texts)[0]


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ([{"from": "human", "value": "Hi"}], "must be like"),
        ([{"role": "assistant", "content": [{"type": "image"}]}], "must be like"),
        ([*MESSAGES, {"role": "asistant", "content": "a"}], "Did you mean 'assistant'"),
        (MESSAGES[:2], "no answer with the role 'assistant'"),
    ],
)
def test_messages_that_cannot_be_trained_on_are_refused(messages, message):
    with pytest.raises(DataError, match=message):
        conversation(messages, "row 3")


def test_roles_are_read_in_any_case_and_spacing():
    typed = [message | {"role": f"{message['role'].title()} "} for message in MESSAGES]
    assert json.loads(conversation(typed, "")) == MESSAGES


def test_a_model_without_a_template_is_refused(tokenizer):
    tokenizer.chat_template = None
    with pytest.raises(ConfigError, match="has no chat template"):
        row(tokenizer, json.dumps(MESSAGES))


def test_a_turn_with_a_weight_of_zero_is_no_answer(tokenizer):
    messages = [*MESSAGES[:2], MESSAGES[2] | {"weight": 0}, *MESSAGES[3:]]
    text, spans = rendered(conversation(messages, ""), tokenizer)
    assert [text[start:end] for start, end in spans] == ["very dull"]
