import copy
import math
import pickle
import sys
import threading
import time
import traceback

import pytest

from tdahub.errors import ConfigError, EvaluatorError
from tdahub.evaluators import ApiConfig, GenerativeEvaluator, api_to_generative_model, score_all
from tdahub.store.code_hash import hash_arguments
from tests.completions_server import completions_server, reply_to

pytest.importorskip("openai")
KEY = "sk-made-up-9f8e7d6c5b4a"
PROMPT = "say yes or no: yes, so"  # eight tokens, with " yes" twice and " no" once
YES, NO = 3 / 18, 2 / 18


@pytest.fixture(autouse=True)
def _no_settings(monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_API_BASE_URL", "OPENAI_BASE_URL"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def server():
    with completions_server() as running:
        yield running


@pytest.fixture
def make(server, tmp_path):
    def evaluator(model="m", url=server.url, **options):
        config = ApiConfig(url, KEY, cache_dir=tmp_path, **options)
        return GenerativeEvaluator(api_to_generative_model(model, config))

    return evaluator


@pytest.mark.parametrize(
    ("prompt", "outputs", "expected"),
    [
        (PROMPT, " yes", YES),
        (PROMPT + " ", ["yes"], YES),
        (PROMPT, [" yes", " no"], YES + NO),
        (PROMPT, [" yes no", " yes", " yes"], YES),
        (PROMPT, [" yes no"], YES * 2 / 19),
        (PROMPT, [" no", " none"], NO + 1 / 18),
    ],
)
def test_the_probability_is_that_of_any_accepted_output(make, prompt, outputs, expected):
    assert make()(prompt, outputs) == pytest.approx(expected)


def test_an_output_that_starts_within_a_token_is_refused(make):
    with pytest.raises(EvaluatorError, match="One token spans"):
        make()(PROMPT, ["rry"])


@pytest.mark.parametrize("name", ["OPENAI_API_BASE_URL", "OPENAI_BASE_URL"])
def test_the_address_and_key_may_come_from_the_environment(server, monkeypatch, tmp_path, name):
    monkeypatch.setenv("TDAHUB_HOME", str(tmp_path))
    monkeypatch.setenv(name, server.url)
    monkeypatch.setenv("OPENAI_API_KEY", KEY + "\n")
    assert GenerativeEvaluator(api_to_generative_model("m"))(PROMPT, " no") == pytest.approx(NO)
    assert [(r["model"], r["key"]) for r in server.requests] == [("m", f"Bearer {KEY}")]


def test_there_is_no_default_server():
    with pytest.raises(ConfigError, match="there is no default"):
        ApiConfig(api_key=KEY)


@pytest.mark.parametrize(
    "arguments",
    [
        {"base_url": KEY},
        {"base_url": f"http://me:{KEY}@127.0.0.1/v1"},
        {"base_url": f"http://127.0.0.1/v1?key={KEY}"},
        {"api_key": f"{KEY}\nmore"},
        {"timeout": 0},
        {"max_concurrency": 0},
    ],
)
def test_bad_settings_are_refused_without_quoting_the_key(server, arguments):
    with pytest.raises(ConfigError) as caught:
        ApiConfig(**{"base_url": server.url} | arguments)
    assert KEY not in str(caught.value)


def test_without_openai_the_error_names_the_extra(make, monkeypatch):
    monkeypatch.setitem(sys.modules, "openai", None)
    with pytest.raises(ConfigError, match=r"tdahub\[api\]"):
        make()


def test_the_key_is_in_no_repr_pickle_file_or_hash(make, server, tmp_path):
    evaluator, config = make(), ApiConfig(server.url, KEY)
    evaluator(PROMPT, " yes")
    [file] = tmp_path.rglob("*.json")
    shown = [repr(evaluator), repr(config), pickle.dumps((evaluator, config)), file.read_text()]
    assert KEY not in str(shown)
    keyless = ApiConfig(server.url, "sk-another")
    assert hash_arguments({"config": config}) == hash_arguments({"config": keyless})
    pickle.loads(pickle.dumps(evaluator))(PROMPT, " no")
    copy.deepcopy(evaluator)(PROMPT, " so")
    assert [request["key"] for request in server.requests[1:]] == ["Bearer none", f"Bearer {KEY}"]


@pytest.mark.parametrize("status", [400, 401, 404, 500])
def test_a_server_that_quotes_the_key_does_not_get_it_into_the_error(make, server, status):
    server.answer = lambda _: (status, {"error": f"bad key {KEY} or ***{KEY[-8:]}"})
    with pytest.raises(EvaluatorError, match=str(status)) as caught:
        make(max_retries=0)(PROMPT, " yes")
    assert KEY[-8:] not in "".join(traceback.format_exception(caught.value))
    assert caught.value.__context__ is None


def test_429_is_retried_and_then_reported(make, server):
    server.answer = lambda prompt: (429, {}) if len(server.requests) < 3 else reply_to(prompt)
    assert make(max_retries=2)(PROMPT, " yes") == pytest.approx(YES)
    server.answer = lambda _: (429, {})
    with pytest.raises(EvaluatorError, match="429.*max_concurrency"):
        make(max_retries=1)(PROMPT, " no")
    assert len(server.requests) == 3 + 2


def test_a_timeout_is_retried_and_then_reported(make, server):
    over = threading.Event()
    server.answer = lambda prompt: (len(server.requests) == 2 or over.wait()) and reply_to(prompt)
    try:
        assert make(timeout=1, max_retries=1)(PROMPT, " yes") == pytest.approx(YES)
        with pytest.raises(EvaluatorError, match="timed out after 0.05 s in 1 attempt"):
            make(timeout=0.05, max_retries=0)(PROMPT, " no")
    finally:
        over.set()


def test_a_redirect_is_not_followed(make, server):
    server.answer = lambda _: (307, {})
    with pytest.raises(EvaluatorError, match="redirect"):
        make()(PROMPT, " yes")
    assert len(server.requests) == 1


def changed(added=(" x",), **changes):
    """Return an `answer` with each named part of its log-probabilities put through a function."""

    def answer(prompt):
        reply = reply_to(prompt, added)
        given = reply["choices"][0]["logprobs"]
        for name in given:
            given[name] = changes.get(name, changes.get("each", list))(given[name])
        return reply

    return answer


def shifted(prompt):
    """As llama-cpp-python without a start token: the generated token has no entry."""
    return changed(each=lambda values: values[:-1])(prompt)


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (lambda p: {"choices": [{"text": p, "logprobs": None}]}, "no log-probabilities"),
        (lambda p: {"choices": [{"text": p, "logprobs": {"content": []}}]}, "no log-prob"),
        (lambda p: {"choices": []}, "no log-probabilities"),
        (lambda p: b"<html>", "no log-probabilities"),
        (lambda p: reply_to(""), "did not echo the prompt"),
        (changed(each=lambda values: values[-1:]), "did not echo the prompt's tokens"),
        (changed(token_logprobs=lambda values: [None] * len(values)), "gave None"),
        (changed(token_logprobs=lambda values: [-9999.0] * len(values)), "gave -9999"),
        (changed(token_logprobs=lambda values: [0.5] * len(values)), "gave 0.5"),
        (changed(token_logprobs=lambda values: [math.nan] * len(values)), "nan|no log-prob"),
        (changed(token_logprobs=lambda values: values[1:]), "misaligned"),
        (changed(token_logprobs=lambda values: [*values[1:], -1.0]), "misaligned"),
        (changed(tokens=lambda tokens: [*tokens[1:], " x"]), "misaligned"),
        (changed(text_offset=lambda offsets: [2 * offset for offset in offsets]), "misaligned"),
        (shifted, "shifted by a token"),
        (lambda p: reply_to(p, ()) if p.startswith(PROMPT) else shifted(p), "shifted by a token"),
        (lambda p: reply_to(p, ()), "generates nothing"),
    ],
)
def test_missing_or_misaligned_log_probs_are_errors(make, server, tmp_path, answer, message):
    server.answer = answer
    with pytest.raises(EvaluatorError, match=message):
        make()(PROMPT, " yes")
    assert not list(tmp_path.rglob("*.json"))


@pytest.mark.parametrize(
    "answer",
    [
        changed(text_offset=lambda _: None, top_logprobs=lambda _: None),
        changed(text_offset=lambda offsets: [-1] * len(offsets)),
        changed(
            tokens=lambda tokens: ["<s>", *tokens],
            text_offset=lambda offsets: [-1] * (len(offsets) + 1),
            each=lambda values: [None, *values],
        ),
        changed(
            tokens=lambda tokens: ["<s>", *tokens],
            text_offset=lambda offsets: [0, *(offset + 3 for offset in offsets)],
            each=lambda values: [None, *values],
        ),
        lambda prompt: reply_to(prompt, () if prompt.startswith(PROMPT) else (" x",)),
    ],
    ids=["no offsets", "offsets of -1", "-1 after <s>", "a start token", "an end of text"],
)
def test_other_ways_to_echo_give_the_same_probability(make, server, answer):
    server.answer = answer
    assert make()(PROMPT, [" yes no"]) == pytest.approx(YES * 2 / 19)


def in_parts(prompt):
    """As SGLang: no offsets, and U+FFFD for each of the two tokens of an é."""
    reply = reply_to(prompt.replace("é", "\ufffd\ufffd"))
    choice = reply["choices"][0]
    choice["text"] = prompt + " x"
    choice["logprobs"]["text_offset"] = [-1] * len(choice["logprobs"]["tokens"])
    return reply


def test_without_offsets_a_split_character_is_refused_in_the_output_alone(make, server):
    server.answer = in_parts
    assert make()("é" + PROMPT, " yes") == pytest.approx(3 / 20)
    with pytest.raises(EvaluatorError, match="do not spell"):
        make()(PROMPT + ":", "é")


def test_replies_are_cached_by_server_and_model(make, server, tmp_path):
    evaluator = make()
    assert evaluator(PROMPT, " yes") == evaluator(PROMPT, " yes")
    assert len(server.requests) == 1
    [file] = tmp_path.rglob("*.json")
    file.write_text(file.read_text().replace("-1.", "-2."))
    assert make()(PROMPT, " yes") == pytest.approx(YES)
    make("other")(PROMPT, " yes")
    make(cache=False)(PROMPT, " yes")
    with completions_server() as second:
        make(url=second.url)(PROMPT, " yes")
    assert (len(server.requests), len(second.requests)) == (4, 1)


def test_replies_of_other_weights_under_the_same_name_are_not_used(make, server):
    prompts, outputs = [PROMPT, f"so {PROMPT}"], [" yes"] * 2
    assert score_all(make(), prompts, outputs) == score_all(make(), prompts, outputs)
    assert len(server.requests) == 3

    def retrained(prompt):
        reply = reply_to(prompt)
        values = reply["choices"][0]["logprobs"]
        values["token_logprobs"] = [x and 2 * x for x in values["token_logprobs"]]
        values["top_logprobs"] = None
        return reply

    server.answer = retrained
    with pytest.raises(EvaluatorError, match="serves another model. Delete"):
        score_all(make(), prompts, outputs)


def test_requests_are_counted_before_any_is_sent(make, server, capsys):
    prompts, outputs = ["a", "b", "a"], [[" x", " y"]] * 3
    make()("a", " x")
    with pytest.raises(EvaluatorError, match="needs 4 requests"):
        score_all(make(max_requests=3), prompts, outputs)
    assert len(server.requests) == 1
    score_all(make(max_requests=4), prompts, outputs)
    assert len(server.requests) == 5
    assert "4 requests to send" in capsys.readouterr().err


def test_as_many_requests_as_allowed_run_at_once(make, server):
    running, peaks, together = [], [], threading.Barrier(3, timeout=20)

    def answer(prompt):
        running.append(prompt)
        together.wait()
        time.sleep(0.02)
        peaks.append(len(running))
        running.remove(prompt)
        return reply_to(prompt)

    server.answer = answer
    prompts = ["a" + " b" * count for count in range(9)]
    scores = score_all(make(max_concurrency=3), prompts, [" b"] * 9)
    assert scores == pytest.approx([(1 + count) / (11 + count) for count in range(9)])
    assert max(peaks) == 3


def test_a_failure_stops_the_run_and_keeps_the_replies_before_it(make, server):
    server.answer = lambda prompt: (400, {}) if prompt.startswith("c") else reply_to(prompt)
    evaluator, prompts = make(max_concurrency=1), list("abcdef")
    with pytest.raises(EvaluatorError, match="400"):
        score_all(evaluator, prompts, [" x"] * 6)
    assert len(server.requests) == 3
    with pytest.raises(EvaluatorError, match="needs 5 requests"):  # one compares the cache
        score_all(make(max_requests=0), prompts, [" x"] * 6)
