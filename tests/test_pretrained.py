"""A real pretrained model, in a process that sees the user's Hub and its cache."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tdahub import Benchmark
from tdahub.config.builtin import builtin_cards
from tdahub.config.documents import read_yaml
from tdahub.errors import ConfigError, HubError
from tdahub.hub.resources import download_model

RUN = """
import json, sys
from tdahub import Benchmark
from tdahub.explainers import GradCos
from tdahub.hub.transport import Unreachable
from tdahub.hub.resources import download_model

card = json.loads(sys.argv[1])
try:
    download_model(card["model"]["args"]["pretrained"], card["model"]["args"]["revision"])
except Unreachable:
    sys.exit(75)

def rows(words):
    return [(f"The {thing} was {word}.", label)
            for label, some in enumerate(words) for word in some for thing in ("film", "acting")]

seen = [["bad", "awful", "boring", "poor", "dull"], ["good", "great", "lovely", "superb", "fine"]]
unseen = [["terrible", "horrible", "dreadful"], ["wonderful", "excellent", "fantastic"]]
built = Benchmark.train(card, train_dataset=rows(seen), eval_dataset=rows(unseen))
bench = Benchmark.load_pretrained(built.path)
print(json.dumps([bench.sanity_check(), bench.evaluate(GradCos)["score"], str(bench.path)]))
"""
UNLESS_UNREACHABLE = """
from tdahub.hub.transport import Unreachable
from tdahub.hub.resources import download_model
try:
    download_model("EleutherAI/pythia-14m", None)
except Unreachable:
    raise SystemExit(75)
"""
GUIDES_CLAIMS = """
assert set(gallery.top[0].tolist()) == {3, 17, 38, 60}
assert len(set(suspects[0].tolist()) & {3, 17, 38, 60}) >= 3
assert without_suspects < with_all - 10
shares = method.explain_tokens(first.inputs, first.targets, rows=[3]).flatten()
assert bench.tokenizer.decode(bench.train_dataset[3][0]["input_ids"][-5:]) == asked[0]["completion"]
assert shares[-5:].sum() > shares.sum() / 2
"""


def test_minilm_knows_words_that_it_was_not_fine_tuned_on(users_environment, tmp_path):
    card = read_yaml(builtin_cards()["sst2_class_detection"]) | {"bench_save_dir": str(tmp_path)}
    card["training"] |= {"epochs": 8, "batch_size": 10, "num_checkpoints": 1}
    command = [sys.executable, "-c", RUN, json.dumps(card)]
    run = subprocess.run(command, env=users_environment, capture_output=True, text=True)
    if run.returncode == 75:
        pytest.skip("the Hub cannot be reached, and MiniLM is not in its cache")
    assert run.returncode == 0, run.stderr
    figures, score, path = json.loads(run.stdout)
    assert min(figures["eval_accuracy"], score) > 0.9
    with open(f"{path}/README.md") as readme:
        assert card["model"]["args"]["revision"] in readme.read()


def test_offline_asks_the_hub_for_no_model(tmp_path):
    with pytest.raises(HubError, match="Cannot download the model.*outgoing traffic has been dis"):
        download_model("nobody/nothing", None, offline=True)
    with pytest.raises(ConfigError, match="not built yet, and its pretrained model is on the Hub"):
        Benchmark.load_pretrained("sst2_class_detection", tmp_path, offline=True)


def test_the_guide_finds_the_poisoned_rows_and_their_tokens(users_environment, tmp_path):
    page = (Path(__file__).parents[1] / "docs/guides/debug_a_prediction.md").read_text()
    blocks = re.findall(r"(?s)not run: .*? -->\n```python\n(.*?)```", page)
    script = "\n".join([UNLESS_UNREACHABLE, *blocks, GUIDES_CLAIMS])
    command = [sys.executable, "-c", script]
    run = subprocess.run(
        command, env=users_environment, cwd=tmp_path, capture_output=True, text=True
    )
    if run.returncode == 75:
        pytest.skip("the Hub cannot be reached, and Pythia is not in its cache")
    assert run.returncode == 0, run.stderr
