"""Conversations reach a template as they were written, and only their answers are learnt."""

import json
import re
from datetime import date

import pytest
import torch
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from tdahub.data.table import Table
from tdahub.data.text.chat import Conversation, conversation
from tdahub.data.tokenizing import tokenize
from tdahub.errors import ConfigError, DataError

CALLS = "{% for c in m.tool_calls or [] %}<call>{{ c.function | tojson }}</call>{% endfor %}"
# Each marks its answers with « and ». With the marks in force, transformers finds them itself.
STYLES = {
    # As Qwen3: reasoning is kept only after the last user's turn, and the last turn always has it.
    "thinking": (
        "{% set last = namespace(user=0) %}{% for m in messages %}{% if m.role == 'user' %}"
        "{% set last.user = loop.index0 %}{% endif %}{% endfor %}"
        "{% if tools %}<|a|>system\n{{ tools | tojson }}<|z|>\n{% endif %}"
        "{% for m in messages %}<|a|>{{ m.role ~ '\n' }}{% if m.role == 'assistant' %}«"
        "{% if loop.index0 > last.user and (loop.last or m.reasoning_content) %}"
        "<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}" + CALLS + "<|z|>»"
        "{% else %}{{ m.content }}<|z|>{% endif %}{{ '\n' }}{% endfor %}"
        "{% if add_generation_prompt %}<|a|>assistant{{ '\n' }}{% endif %}"
    ),
    # As Llama 3: a dated system turn, results in JSON, and a header after the last turn.
    "headers": (
        "<|a|>system<|b|>{{ strftime_now('%Y') }}<|z|>{% for m in messages %}<|a|>{{ m.role }}<|b|>"
        "{% if m.role == 'assistant' %}«{{ m.reasoning_content }}{{ m.content | trim }}" + CALLS
        + "<|z|>»{% else %}{{ m.content | tojson }}<|z|>{% endif %}{% endfor %}<|a|>assistant<|b|>"
    ),
    # As Gemma: the assistant has another name, and must take turns with the others.
    "alternating": (
        "{% for m in messages %}{% if (m.role == 'assistant') != loop.index0 % 2 %}"
        "{{ raise_exception('roles must alternate') }}{% endif %}{% if m.role == 'assistant' %}"
        "<|a|>model {{ '' }}«{{ m.reasoning_content }}{{ m.content }}" + CALLS + "<|z|>»"
        "{% else %}<|a|>user {{ m.content }}<|z|>{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|a|>model {% endif %}"
    ),
}  # fmt: skip
PLAIN = "{% for m in messages %}<|a|>{{ m.role }}:{{ m.content }}<|z|>{% endfor %}"


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def call(arguments, **more):
    return assistant(
        "", tool_calls=[{"function": {"name": "weigh", "arguments": arguments}}], **more
    )


RESULT = {"role": "tool", "content": 'It says "7"'}
TOOLS = [{"type": "function", "function": {"name": "weigh", "description": "Weigh a box"}}]
TALKS = {
    "one answer": [user("Hi"), assistant("Hello")],
    "the same again": [user("Yes"), assistant("Yes")] * 3,
    "reasoning": [user("2+2"), assistant("4", reasoning_content="Count.")] * 2,
    "tools": [
        user("Box 1"),
        call({"z": 1, "a": 2.0, "day": None}, reasoning_content="Scales."),
        RESULT,
        assistant("7 kg", reasoning_content="Read."),
    ]
    * 2,
}


def tokenizer_of(template, *, marked=False):
    core = Tokenizer(models.BPE({chr(k): k for k in range(128)}, []))
    core.decoder = decoders.Fuse()
    core.add_special_tokens(["<|a|>", "<|b|>", "<|z|>"])
    marks = ("{% generation %}", "{% endgeneration %}") if marked else ("", "")
    template = template.replace("«", marks[0]).replace("»", marks[1])
    return PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<|z|>", chat_template=template)


def row(tokenizer, *texts, **options):
    table = Table.of_texts([texts], torch.zeros(1))
    inputs, targets = tokenize(table, tokenizer, generation=True, where="here", **options)[0]
    return inputs["input_ids"].tolist(), targets


def learnt(tokenizer, messages, prompt=(), **extras):
    targets = row(tokenizer, conversation(list(prompt), messages, "row 3", **extras))[1]
    return tokenizer.decode(targets[targets != -100])


@pytest.mark.parametrize("marked", [False, True])
@pytest.mark.parametrize("talk", TALKS)
@pytest.mark.parametrize("style", STYLES)
def test_the_answers_are_what_transformers_marks_as_the_assistants(style, talk, marked):
    template = STYLES[style].replace("strftime_now('%Y')", "2025")
    expected = tokenizer_of(template, marked=True).apply_chat_template(
        TALKS[talk], tools=TOOLS, return_assistant_tokens_mask=True
    )
    stored = conversation([], TALKS[talk], "", tools=TOOLS)
    ids, targets = row(tokenizer_of(STYLES[style], marked=marked), stored)
    assert ids == expected["input_ids"][: len(ids)]
    places = torch.tensor(expected["assistant_masks"]).nonzero()
    assert (targets != -100).nonzero().tolist() == places.tolist()


@pytest.mark.parametrize("marked", [False, True])
def test_turns_of_the_prompt_and_turns_that_are_switched_off_are_not_learnt(marked):
    tokenizer = tokenizer_of(STYLES["alternating"], marked=marked)
    last = [user("Again"), assistant("Right")]
    assert learnt(tokenizer, last[1:], [user("Hi"), assistant("Wrong"), last[0]]) == "Right<|z|>"
    for switch in ({"weight": 0}, {"train": False}):
        assert learnt(tokenizer, [user("Hi"), assistant("Wrong", **switch), *last]) == "Right<|z|>"


def test_the_forms_of_openai_and_sharegpt_give_the_turns_that_templates_expect():
    arguments = {"z": 1, "a": [2.5, "x"]}
    function = {"name": "weigh", "arguments": arguments}
    quoted = function | {"arguments": json.dumps(arguments)}
    calls = [{"type": "function", "function": function}]
    expected = [user("Hi"), assistant("", tool_calls=calls), RESULT]
    parts = [{"type": "text", "text": "H"}, {"type": "text", "text": "i"}]
    sharegpt = {
        "Human ": "Hi",
        "function_call": json.dumps(function),
        "observation": RESULT["content"],
    }
    for messages in (
        [user(parts), assistant(None, tool_calls=[calls[0] | {"function": quoted}]), RESULT],
        [user("Hi"), assistant(None, function_call=quoted), RESULT | {"role": "function"}],
        [{"from": role, "value": text} for role, text in sharegpt.items()],
    ):
        found = Conversation.parse(conversation([], messages, "", tools=[TOOLS[0]["function"]]))
        assert (found.messages, found.tools) == (expected, TOOLS)
        assert json.dumps(arguments) in json.dumps(found.messages)


def test_a_tools_result_keeps_its_type():
    result = {"role": "tool", "content": {"kg": 7.0, "box": [1]}}
    stored = conversation([], [user("Hi"), call({}), result, assistant("7")], "")
    tokenizer = tokenizer_of(STYLES["headers"])
    assert json.dumps(result["content"]) in tokenizer.decode(row(tokenizer, stored)[0])


def test_a_rows_variables_reach_the_template_and_todays_date_does_not():
    tokenizer = tokenizer_of("{{ strftime_now('%F') }}{{ mood }}" + PLAIN)
    ids, _ = row(tokenizer, conversation([], TALKS["one answer"], "", variables={"mood": "calm"}))
    assert tokenizer.decode(ids).startswith(f"{date(2025, 1, 1)}calm")
    with pytest.raises(DataError, match="'max_length' .* is no template's variable"):
        learnt(tokenizer, TALKS["one answer"], variables={"max_length": 3})


@pytest.mark.parametrize(
    ("template", "messages", "lost"),
    [
        ("{{ tools | tojson }}" + PLAIN, TALKS["tools"], "tool call"),
        (PLAIN, TALKS["reasoning"], "reasoning_content"),
        (
            PLAIN.replace("in messages", "in messages if m.role != 'system'"),
            [{"role": "system", "content": "Be brief."}, *TALKS["one answer"]],
            "content of the system",
        ),
        (
            PLAIN.replace("m.content", "m.content.split('</think>')[-1]"),
            [user("2+2"), assistant("<think>Count two more.</think>4")],
            "content of the assistant",
        ),
    ],
)
def test_a_template_that_loses_a_part_of_the_row_is_refused(template, messages, lost):
    with pytest.raises(DataError, match=f"leaves out the {lost}.*chat_template"):
        learnt(tokenizer_of(template), messages, tools=TOOLS)


def test_a_template_in_which_answers_cannot_be_found_is_refused():
    shouted = PLAIN.replace("m.content", "m.content if loop.last else m.content | upper")
    with pytest.raises(DataError, match=re.escape("{% generation %}")):
        learnt(tokenizer_of(shouted), [user("HI"), assistant("hello")] * 2)


def test_a_long_conversation_loses_its_start_and_keeps_its_first_answer():
    tokenizer = tokenizer_of(PLAIN)
    tokenizer.model_max_length = 8
    ids, targets = row(tokenizer, conversation([], TALKS["the same again"], ""))
    assert tokenizer.decode(ids) == "ant:Yes<|z|>"
    assert targets.tolist() == [-100] * 4 + ids[4:]


def test_a_template_applied_by_hand_gives_the_templates_tokens_when_asked():
    tokenizer, texts = tokenizer_of(PLAIN), ("<|a|>user:Hi<|z|><|a|>assistant: ", "Hello<|z|>")
    expected = tokenizer.apply_chat_template([user("Hi"), assistant(" Hello")])["input_ids"]
    assert row(tokenizer, *texts, special_tokens=True)[0] == expected
    assert tokenizer.pad_token_id not in row(tokenizer, *texts)[0]


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ([{"speaker": "human", "text": "Hi"}], "must be like"),
        ([assistant([{"type": "image"}])], "must be like"),
        ([{"role": "asistant", "content": "a"}], "Did you mean 'assistant'"),
        ([user("Hi")], "no answer with the role 'assistant'"),
        ([assistant("a", weight=0.5)], "'weight' .* must be 0 or 1"),
        ([call("{not json")], "arguments that are an object"),
    ],
)
def test_messages_that_cannot_be_trained_on_are_refused(messages, message):
    with pytest.raises(DataError, match=message):
        conversation([], messages, "row 3")


def test_a_model_without_a_template_is_refused():
    with pytest.raises(ConfigError, match="has no chat template"):
        learnt(tokenizer_of(""), TALKS["one answer"])
