import json
import subprocess
import sys

import pytest
import torch
from transformers import AutoModel, AutoTokenizer

from tdahub import Benchmark
from tdahub.errors import ConfigError, ExplainerError, HubError
from tdahub.explainers import Embedding, GradDot
from tests.benchmarks.pretrained_cards import build
from tests.tiny_models import reviews, tiny_bert, tiny_gpt2

TEXTS = ["the film is good", "a plot", "the film and the plot was very very dull " * 3, "bad"]
MINILM = """
import sys
from transformers import AutoTokenizer
from tdahub.explainers import Embedding
from tdahub.hub.transport import Unreachable

texts = ["The film was a delight.", "What a wonderful movie!", "Rain fell on the harbour."]
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1], pad_token="<|endoftext|>")
rows = [(tokenizer(text), 0) for text in texts]
try:
    explainer = Embedding(None, rows, tokenizer=tokenizer)
except Unreachable:
    sys.exit(75)
print(explainer.explain(tokenizer(texts, padding=True, return_tensors="pt")).tolist())
"""


@pytest.fixture
def encoder(tmp_path):
    return tiny_bert(tmp_path / "encoder")


@pytest.fixture
def decoder(tmp_path):
    return tiny_gpt2(tmp_path / "decoder")


def explainer(decoder, **arguments):
    tokenizer = AutoTokenizer.from_pretrained(decoder)
    rows = [(tokenizer(text), k % 2) for k, text in enumerate(TEXTS)]
    return Embedding(None, rows, tokenizer=tokenizer, **arguments)


@pytest.mark.parametrize("pooling", ["mean", "cls"])
def test_it_is_the_cosine_of_each_text_encoded_alone(encoder, decoder, tmp_path, pooling):
    (tmp_path / "encoder" / "sentence_bert_config.json").write_text('{"max_seq_length": 12}')
    model, read = AutoModel.from_pretrained(encoder), AutoTokenizer.from_pretrained(encoder)
    alone = (read(text, truncation=True, max_length=12, return_tensors="pt") for text in TEXTS)
    hidden = [model(**inputs).last_hidden_state[0] for inputs in alone]
    vectors = torch.stack([x.mean(0) if pooling == "mean" else x[0] for x in hidden])
    expected = torch.cosine_similarity(vectors[:, None], vectors, dim=2)
    tokenizer = AutoTokenizer.from_pretrained(decoder, pad_token="<|endoftext|>")
    queries = tokenizer(TEXTS, padding=True, padding_side="left", return_tensors="pt")
    found = explainer(decoder, encoder=encoder, pooling=pooling).explain(queries)
    torch.testing.assert_close(found, expected)
    labelled = explainer(decoder, encoder=encoder, pooling=pooling, within_label=True)
    assert (labelled.explain(queries, torch.ones(4).long()) > 0).tolist() == [[0, 1, 0, 1]] * 4


def test_minilm_gives_the_cosines_of_sentence_transformers(users_environment, decoder):
    command = [sys.executable, "-c", MINILM, decoder]
    run = subprocess.run(command, env=users_environment, capture_output=True, text=True)
    if run.returncode == 75:
        pytest.skip("the Hub cannot be reached, and MiniLM is not in its cache")
    assert run.returncode == 0, run.stderr
    first, second, _ = json.loads(run.stdout)
    # As sentence-transformers 6.3 computes them.
    assert [*first, second[2]] == pytest.approx([1, 0.6239, 0.1013, 0.0962], abs=1e-4)


def test_what_would_give_other_vectors_than_the_encoders_is_refused(encoder, decoder, tmp_path):
    with pytest.raises(ExplainerError, match="Set pooling"):
        explainer(decoder, encoder=encoder)
    with pytest.raises(ExplainerError, match="needs the tokenizer"):
        Embedding(None, [(torch.ones(2), 0)])
    config = tmp_path / "encoder" / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"num_hidden_layers": 3}))
    with pytest.raises(ConfigError, match="no weights for encoder.layer.2"):
        explainer(decoder, encoder=encoder, pooling="mean")
    (tmp_path / "encoder" / "modules.json").write_text('[{"type": "models.Dense"}]')
    with pytest.raises(ConfigError, match="needs a models.Dense"):
        explainer(decoder, encoder=encoder, pooling="mean")


def test_it_is_a_trivial_score_that_runs_only_when_named(encoder, decoder, tmp_path, monkeypatch):
    rows = [{"text": text} for text, _ in reviews(30)]
    bench = build(tmp_path, decoder, rows, head="causal_lm")
    monkeypatch.setattr("tdahub.models.text_encoder.downloaded", lambda *_: pytest.fail("fetched"))
    mine = Embedding, {"encoder": encoder, "pooling": "mean"}
    assert "mine" in bench.compare({"mine": mine, "grad_dot": GradDot}).baselines
    assert "embedding" not in bench.audit(["grad_dot"], tune=False).scores
    local = tmp_path / "encoder"
    monkeypatch.setattr("tdahub.models.text_encoder.downloaded", lambda *_: local)
    audit = bench.audit(["embedding", "grad_dot"], tune=False)
    assert audit.scores["embedding"]["score"] == bench.evaluate(*mine)["score"]
    assert "embedding" in audit._comparison.baselines


def test_a_benchmark_that_is_loaded_offline_downloads_no_encoder(decoder, tmp_path):
    built = build(tmp_path, decoder, [{"text": text} for text, _ in reviews(16)], head="causal_lm")
    with pytest.raises(HubError, match="outgoing traffic has been disabled"):
        Benchmark.load_pretrained(built.path, offline=True).evaluate(Embedding)
