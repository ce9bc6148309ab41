"""The stored index, and the methods on it."""

import copy
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.nn.functional import normalize
from transformers import MistralConfig, MistralForCausalLM

from tdahub._randomness import seeded
from tdahub.errors import ExplainerError, IntegrityError
from tdahub.explainers import Gradients, LoGra, TrackStar
from tdahub.gradients import index
from tdahub.training import workers
from tests.explainers.hard_models import make_case
from tests.explainers.naive import assert_close
from tests.explainers.test_gradients import NAMES, by_layer, problem


@pytest.fixture(autouse=True)
def shards_of_three_rows(monkeypatch):
    monkeypatch.setattr(index, "_SHARD_TOKENS", 3)


def whitened(model, data, train, others):
    """Return each of `others` under the inverse root of each layer's damped `train` moments."""
    layers, roots = Gradients(model, data).layers, []
    means = [g.square().sum() / g.shape[1] for g in by_layer(model, layers, train)]
    for g, mean in zip(by_layer(model, layers, train), means, strict=True):
        shift = 0.1 * max(mean, 1e-10 * max(means)) * torch.eye(g.shape[1]).double()
        roots.append(torch.linalg.cholesky(torch.linalg.inv(g.T @ g + shift)))
    return [
        torch.cat([g @ root for g, root in zip(by_layer(model, layers, x), roots, strict=True)], 1)
        for x in others
    ]


@pytest.mark.parametrize("name", NAMES)
def test_at_full_rank_they_equal_the_dense_block_diagonal_solve_and_its_cosine(name):
    model, data, queries, train, asked = problem(name)
    rows, questions = whitened(model, data, train, [train, asked])
    assert_close(LoGra(model, data, rank=1000).explain(*queries), questions @ rows.T, 1e-6)
    cosines = normalize(questions) @ normalize(rows).T
    assert_close(TrackStar(model, data, rank=1000).explain(*queries), cosines, 1e-6)


def counting(monkeypatch):
    spans, run = [], index._Filling.run
    monkeypatch.setattr(index._Filling, "run", lambda *x: spans.append(x[1].start) or run(*x))
    return spans


def test_a_second_method_reads_the_index_and_a_stopped_filling_resumes(tmp_path, monkeypatch):
    c, spans = make_case("mlp"), counting(monkeypatch)
    expected = LoGra(c.model, c.data, rank=2).explain(*c.queries)
    first = TrackStar(c.model, c.data, index=tmp_path, rank=2)
    assert first.stored_bytes > 11 * 8 * sum(x.stop - x.start for x in first.index.columns.values())
    (tmp_path / "shard-0000000006.safetensors").rename(tmp_path / ".shard.part")
    spans.clear()
    for _ in range(2):
        assert_close(LoGra(c.model, c.data, index=tmp_path, rank=2).explain(*c.queries), expected)
    assert spans == [6]


def doubled(model):
    model = copy.deepcopy(model)
    model.register_forward_hook(lambda *call: 2 * call[2])
    return model


def moved(model):
    model = copy.deepcopy(model)
    model[0].bias.data[0] += 1e-9
    return model


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: {"model": moved(c.model)}, "another model"),
        (lambda c: {"model": doubled(c.model)}, "code or settings of the model"),
        (lambda c: {"train_dataset": c.data[::-1]}, "other training rows"),
        (
            lambda c: {"train_dataset": [*c.data[:-1], (c.data[-1][0] + 1, 0)]},
            "other training rows",
        ),
        (lambda c: {"temperature": 3}, "temperature"),
        (
            lambda c: {"loss_fn": torch.nn.CrossEntropyLoss(torch.tensor([1, 1, 1.001]).double())},
            "loss_fn",
        ),
        (lambda c: {"layers": "0"}, "other layers"),
        (lambda c: {"rank": 3, "seed": 1}, "another rank and another seed"),
    ],
)
def test_an_index_of_anything_else_is_refused(change, message, tmp_path):
    c = make_case("mlp")
    given = {"model": c.model, "train_dataset": c.data, "index": tmp_path}
    LoGra(**given)
    with pytest.raises(ExplainerError, match=message):
        LoGra(**given | change(c))


@pytest.mark.parametrize("damage", ["flip", "cut", "swap", "foreign"])
def test_a_damaged_shard_is_never_scored_and_is_made_again_once_deleted(damage, tmp_path):
    c, folder = make_case("mlp"), tmp_path / "index"
    expected = LoGra(c.model, c.data, index=folder).explain(*c.queries)
    LoGra(moved(c.model), c.data, index=tmp_path / "other")
    first, shard = sorted(folder.glob("shard*"))[:2]
    whole = shard.read_bytes()
    shard.write_bytes(
        {
            "flip": whole[:-200] + bytes([whole[-200] ^ 1]) + whole[-199:],
            "cut": whole[:-8],
            "swap": first.read_bytes(),
            "foreign": (tmp_path / "other" / shard.name).read_bytes(),
        }[damage]
    )
    with pytest.raises(IntegrityError, match=f"{shard.name} is missing, damaged.*Delete it"):
        LoGra(c.model, c.data, index=folder).explain(*c.queries)
    shard.unlink()
    assert_close(LoGra(c.model, c.data, index=folder).explain(*c.queries), expected)


def test_a_folder_of_other_things_a_file_and_a_later_format_are_refused(tmp_path):
    c = make_case("mlp")
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(ExplainerError, match="holds notes.txt"):
        LoGra(c.model, c.data, index=tmp_path)
    with pytest.raises(ExplainerError, match="Cannot keep an index"):
        LoGra(c.model, c.data, index=tmp_path / "notes.txt")
    header = LoGra(c.model, c.data, index=tmp_path / "index").index.folder / "index.json"
    for text, message in [(json.dumps({"format_version": 2}), "Upgrade"), ("{", "damaged")]:
        header.write_text(text)
        with pytest.raises(IntegrityError, match=message):
            LoGra(c.model, c.data, index=header.parent)


def test_a_temporary_index_goes_with_its_explainer():
    c = make_case("mlp")
    explainer = LoGra(c.model, c.data)
    folder = explainer.index.folder
    assert folder.exists()
    del explainer
    assert not folder.exists()


FILL = """
import sys, time
from tdahub.explainers import LoGra
from tdahub.gradients import index
from tests.explainers.hard_models import make_case
index._SHARD_TOKENS, run, c = 3, index._Filling.run, make_case("mlp", 30)
index._Filling.run = lambda *x: print(x[1].start, flush=True) or time.sleep(0.05) or run(*x)
print("ready", flush=True), input()
LoGra(c.model, c.data, index=sys.argv[1])
"""


def test_separate_processes_share_the_shards_of_one_folder(tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [sys.executable, "-c", FILL, str(tmp_path)]
    both = [subprocess.Popen(command, cwd=Path(__file__).parents[2], **pipes) for _ in range(2)]
    assert [each.stdout.readline() for each in both] == ["ready\n"] * 2
    for each in both:
        print(file=each.stdin, flush=True)
    starts = [int(line) for each in both for line in each.communicate()[0].split()]
    assert sorted(starts) == list(range(0, 30, 3))
    c = make_case("mlp", 30)
    found = LoGra(c.model, c.data, index=tmp_path).explain(*c.queries)
    assert_close(found, LoGra(c.model, c.data).explain(*c.queries))


def test_a_local_worker_fills_it_as_this_process_does(monkeypatch):
    model, data, queries, *_ = problem("mlp")
    expected = LoGra(model, data, layers="0").explain(*queries)
    monkeypatch.setattr(workers, "HELP_AFTER_SECONDS", 0)
    # This process waits for the other, which so gets all the shards.
    taken = workers._Team.next_job

    def next_job(team, wait):
        with team._changed:
            team._changed.wait_for(lambda: not (wait and team._unfinished), 60)
        return taken(team, wait)

    monkeypatch.setattr(workers._Team, "next_job", next_job)
    spans = counting(monkeypatch)
    assert_close(LoGra(model, data, layers="0", workers=2).explain(*queries), expected)
    assert not spans


def test_an_index_of_format_1_still_opens_with_its_scores(tmp_path, monkeypatch):
    stored = Path(__file__).parents[1] / "fixtures" / "index_1"
    model = torch.nn.Linear(3, 2)
    model.load_state_dict({"weight": torch.eye(2, 3) / 2, "bias": torch.zeros(2)})
    rows = torch.arange(15.0).view(5, 3) % 4, torch.arange(5) % 2
    expected = LoGra(model, rows, rank=2).explain(*rows)
    spans = counting(monkeypatch)
    found = LoGra(model, rows, rank=2, index=shutil.copytree(stored, tmp_path / "index"))
    assert_close(found.explain(*rows), expected, 1e-4)
    assert not spans


def test_an_index_is_refused_for_a_setting_that_only_long_rows_show(tmp_path):
    sizes = {"vocab_size": 9, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    with seeded(0):
        config = MistralConfig(**sizes, num_attention_heads=1, num_key_value_heads=1)
        model = MistralForCausalLM(config)
        rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(9, (3, 40))]
    with torch.inference_mode():
        LoGra(model, rows, index=tmp_path, rank=5)
    query = {"input_ids": rows[0]["input_ids"][None]}, rows[0]["labels"][None]
    assert LoGra(model, rows, index=tmp_path, rank=5).explain_tokens(*query).any()
    model.config.sliding_window = 10
    with pytest.raises(ExplainerError, match="settings of the model"):
        LoGra(model, rows, index=tmp_path, rank=5)
