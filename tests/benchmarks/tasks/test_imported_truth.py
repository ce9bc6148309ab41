import datetime
import json
import shutil
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
import yaml
from scipy import stats
from torch.utils.data import DataLoader, TensorDataset

from tdahub import Benchmark
from tdahub.benchmarks.build import builder
from tdahub.benchmarks.core.registry import task_for
from tdahub.config.card import Card, load_card
from tdahub.errors import ConfigError
from tdahub.explainers import Influence, Random
from tdahub.objectives.classification import margins
from tdahub.store.tensors import load_tensors
from tdahub.training.retraining import Retraining

M, N, P = 8, 60, 20
RNG = np.random.default_rng(0)
LISTS = np.stack([RNG.permutation(N)[: N // 2] for _ in range(M)])
MASKS = np.stack([np.isin(np.arange(N), rows) for rows in LISTS])
OUTCOMES = RNG.normal(size=(M, P))


@pytest.fixture
def card(make_card, tmp_path, monkeypatch):
    monkeypatch.setattr(Retraining, "run", lambda *_: pytest.fail("a model was retrained"))

    def make(masks=MASKS, outcomes=OUTCOMES, args=None, id="given", **truth):
        files = {"masks": masks, "outcomes": outcomes}
        for key, content in files.items():
            if not isinstance(content, str):
                files[key] = f"{key}.pt"
                torch.save(content, tmp_path / files[key])
        truth = {key: tmp_path / name for key, name in files.items()} | {"credit": "Bae"} | truth
        made = make_card(
            id=id, task="linear_datamodeling", task_args={"truth": truth} | (args or {})
        )
        made["train_dataset"] = made["train_dataset"] | {"limit": N}
        made["eval_dataset"] = made["eval_dataset"] | {"limit": P}
        return made

    return make


def read(card):
    return task_for(load_card(card)).args.truth.read(N, P)


def changed(array, index, value):
    copy = array.astype(type(value))
    copy[index] = value
    return copy


@pytest.mark.parametrize("negate", [False, True])
def test_the_score_is_scipys_correlation_with_the_files_outcomes(card, negate):
    seeds = np.stack([OUTCOMES, RNG.normal(size=(M, P))])
    bench = Benchmark.train(card(outcomes=seeds, negate=negate))
    ids, scores = bench.queries(None).ids, RNG.normal(size=(P, N))
    truth = seeds.mean(0) * (-1 if negate else 1)
    expected = np.mean([stats.spearmanr(MASKS @ scores[i], truth[:, i])[0] for i in ids])
    assert bench.score(scores[ids], None)["score"] == pytest.approx(expected)


@pytest.mark.parametrize(
    "masks",
    [
        MASKS.astype(np.int8),
        MASKS.astype(">f4"),
        torch.tensor(MASKS).bfloat16(),
        torch.tensor(MASKS).to_sparse(),
        LISTS.astype(np.uint16),
        LISTS.tolist(),
        torch.tensor(LISTS).float(),
        list(torch.tensor(LISTS)),
        {"anything": LISTS},
    ],
)
def test_masks_and_lists_of_any_type_give_the_same_subsets(card, masks):
    assert np.array_equal(read(card(masks))["masks"], MASKS)


def test_lists_may_differ_in_length(card):
    masks = read(card([rows[: 20 + i] for i, rows in enumerate(LISTS)]))["masks"]
    assert [set(np.flatnonzero(mask)) for mask in masks] == [
        set(rows[: 20 + i]) for i, rows in enumerate(LISTS)
    ]


def test_every_format_gives_the_same_truth(card, tmp_path):
    both = {"masks": MASKS, "outcomes": OUTCOMES}
    np.save(tmp_path / "m.npy", LISTS)
    np.savez(tmp_path / "o.npz", np.asfortranarray(OUTCOMES))
    np.savez_compressed(tmp_path / "both.npz", **both)
    tensors = {key: torch.tensor(array) for key, array in both.items()}
    safetensors.torch.save_file(tensors, tmp_path / "both.safetensors")
    torch.save(tensors, tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    torch.save(both, tmp_path / "numpy2.pt")
    with (
        zipfile.ZipFile(tmp_path / "numpy2.pt") as new,
        zipfile.ZipFile(tmp_path / "numpy1.pt", "w") as old,
    ):
        for name in new.namelist():
            old.writestr(name, new.read(name).replace(b"numpy._core", b"numpy.core"))
    whole = ["both.npz", "both.safetensors", "old.pt", "numpy1.pt", "numpy2.pt"]
    for names in [("m.npy", "o.npz"), *zip(whole, whole, strict=True)]:
        truth = read(card(*names))
        assert np.array_equal(truth["masks"], MASKS)
        assert np.array_equal(truth["outcomes"], OUTCOMES[None])


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"masks": MASKS[:, :-1]}, r"masks \[M, 60\].* is \[8, 59\]\. Give train_dataset"),
        ({"masks": MASKS.T}, r"\[60, 8\]\. Transpose"),
        ({"masks": [[0], [1]]}, "only 0 and 1"),
        ({"masks": MASKS[0]}, "2 or more subsets"),
        ({"masks": MASKS[:1]}, "2 or more subsets"),
        ({"masks": np.stack([MASKS, MASKS])}, "2 or more subsets"),
        ({"masks": changed(MASKS, 3, False)}, "subset 3 has 0 of the 60"),
        ({"masks": changed(MASKS, 4, True)}, "subset 4 has 60 of the 60"),
        ({"masks": [*LISTS[1:], []]}, "subset 7 has 0 of the 60"),
        ({"masks": MASKS[[0] * M]}, "all its subsets are the same"),
        ({"masks": changed(MASKS, (0, 1), np.nan)}, "subset 0 holds nan"),
        ({"masks": changed(MASKS, (0, 1), 0.5)}, "subset 0 holds 0.5"),
        ({"masks": LISTS + 1}, "holds 60.* 0 to 59"),
        ({"masks": changed(LISTS, (2, 0), -1)}, "subset 2 holds -1"),
        ({"masks": changed(LISTS, (2, 0), int(LISTS[2, 1]))}, f"2 lists row {LISTS[2, 1]} more"),
        ({"masks": LISTS.T}, "transpose"),
        ({"masks": LISTS.argsort(1)[:, :20]}, "first 30 of the 60 .*train_dataset.limit"),
        ({"masks": {"a": MASKS, "b": MASKS}}, "one named masks, but has a, b"),
        ({"masks": [["a"], ["b"]]}, "real numbers"),
        ({"masks": datetime.date(2020, 1, 1)}, "can run code"),
        ({"masks": MASKS.astype(object)}, "can run code"),
        ({"masks": "absent.npy"}, "absent.npy as task_args.truth.masks.*No such file"),
        ({"masks": "masks.txt"}, r"must be a \.npy"),
        ({"outcomes": OUTCOMES.T}, r"must be \[8, 20\].* is \[20, 8\]\. Transpose"),
        ({"outcomes": OUTCOMES[1:]}, r"each subset in masks.* is \[7, 20\]"),
        ({"outcomes": OUTCOMES[:, 1:]}, r"row of eval_dataset.* is \[8, 19\]"),
        ({"outcomes": torch.zeros(0, M, P)}, r"is \[0, 8, 20\]"),
        ({"outcomes": (OUTCOMES, LISTS)}, "differ in shape"),
        ({"outcomes": changed(OUTCOMES, (5, 6), np.nan)}, "subset 5 for query 6 is nan"),
        ({"outcomes": changed(OUTCOMES, (5, 6), -np.inf)}, "subset 5 for query 6 is -inf"),
        ({"args": {"subsets": 100, "sealed_subsets": 4}}, "Remove sealed_subsets, subsets"),
        ({"args": {"alpha": 0.5, "seeds": 2, "ensemble": 1}}, "Remove alpha, ensemble, seeds"),
        ({"args": {"run": "fixed"}}, "Remove run"),
        ({"credit": None}, "add credit: who made"),
    ],
)
def test_truth_that_does_not_fit_is_refused_before_any_training(card, monkeypatch, given, message):
    monkeypatch.setattr(builder, "train_main", lambda _: pytest.fail("a model was trained"))
    with pytest.raises(ConfigError, match=message):
        Benchmark.train(card(**given))


@pytest.mark.parametrize("name", ["m.npy", "m.npz", "m.safetensors", "m.pt"])
@pytest.mark.parametrize(
    "content", [b"", b"version https://git-lfs", b"<!DOCTYPE html>", b"PK\3\4"]
)
def test_a_failed_download_is_refused_by_name(card, tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ConfigError, match=f"Cannot use .*{name} as task_args.truth.masks"):
        read(card(name))


def test_a_bundle_credits_its_source_and_needs_neither_the_files_nor_their_paths(card, tmp_path):
    plain = card(credit="Bae <script> [et al.](x)\n# 2024")
    plain["task_args"]["truth"] |= {"masks": "files/masks.pt", "outcomes": "files/outcomes.pt"}
    (tmp_path / "files").mkdir()
    for name in ("masks.pt", "outcomes.pt"):
        shutil.move(tmp_path / name, tmp_path / "files")
    (tmp_path / "card.yaml").write_text(yaml.safe_dump(json.loads(json.dumps(plain, default=str))))
    path = Benchmark.train(tmp_path / "card.yaml").path
    shutil.rmtree(tmp_path / "files")
    stored = b"".join(file.read_bytes() for file in path.rglob("*.*"))
    assert str(tmp_path).encode() not in stored
    assert b"masks.pt" not in stored
    assert r"Bae &lt;script&gt; \[et al.\](x) \# 2024" in (path / "README.md").read_text()
    config = yaml.safe_load((path / "config.yaml").read_text())
    assert config["task_args"].keys() == {"truth", "measurement", "correlation"}
    bench = Benchmark.load_pretrained(path)
    assert np.array_equal(bench.ground_truth(bench.queries()).masks, MASKS)
    assert Benchmark.train(config | {"bench_save_dir": path.parent}).path == path
    with pytest.raises(ConfigError, match="names no file"):
        Benchmark.train(config | {"bench_save_dir": tmp_path / "again"})
    with pytest.raises(ConfigError, match=r"task_args\.truth\.masks names a local path"):
        Card.parse(plain, "A stored card")


def test_changed_files_do_not_give_the_old_bundle(card, tmp_path):
    first = Benchmark.train(card())
    assert Benchmark.train(card(LISTS)).fingerprint == first.fingerprint
    with pytest.raises(ConfigError, match=r"before the masks in .*masks\.pt changed"):
        Benchmark.train(card(~MASKS))
    other = card(outcomes=changed(OUTCOMES, (0, 0), 9.0))
    with pytest.raises(ConfigError, match=r"before the outcomes in .*outcomes\.pt changed"):
        Benchmark.train(other)
    rebuilt = Benchmark.train(other | {"bench_save_dir": tmp_path / "again"})
    assert rebuilt.fingerprint != first.fingerprint


def test_dattris_files_give_dattris_score_and_negating_them_is_refused(card, tmp_path):
    pytest.importorskip("dattri")
    from dattri.metric import lds
    from dattri.metric.ground_truth import calculate_lds_ground_truth
    from dattri.model_util.retrain import retrain_lds
    from sklearn.datasets import load_digits

    images, labels = load_digits(return_X_y=True)
    inputs, labels = torch.tensor(images).float() / 16, torch.tensor(labels)
    train, test = (
        TensorDataset(*(t[:N] for t in (inputs, labels))),
        TensorDataset(*(t[-P:] for t in (inputs, labels))),
    )

    def fit(loader, seed):
        model = torch.nn.Linear(64, 10)
        optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
        for x, y in [*loader] * 40:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
        return model

    def losses(checkpoint, loader):
        [(x, y)] = loader
        logits = torch.nn.functional.linear(x, **torch.load(checkpoint))
        return torch.nn.functional.cross_entropy(logits, y, reduction="none")

    retrain_lds(fit, DataLoader(train, N), tmp_path / "models", num_subsets=12, seed=0)
    values, indices = calculate_lds_ground_truth(losses, tmp_path / "models", DataLoader(test, P))

    def build(**truth):
        made = card(indices, values, {"measurement": "log_prob"}, **truth)
        made["model"] = {"name": "linear", "args": {"in_features": 64, "num_outputs": 10}}
        made["training"] = {"optimizer": "sgd", "lr": 1.0, "epochs": 40}
        return Benchmark.train(made, train_dataset=train, eval_dataset=test)

    bench = build()
    queries = bench.queries(None)
    explainer = Influence(bench.model, train, measurement="log_prob")
    scores = explainer.explain(queries.inputs, queries.targets)
    theirs = lds(scores.T, (values[:, queries.ids], indices))[0].mean().item()
    assert theirs > 0.2
    assert bench.evaluate(Influence, max_eval_n=None)["score"] == pytest.approx(theirs, abs=1e-5)
    evidence = json.loads((bench.path / "evidence.json").read_text())
    assert evidence["imported_truth"]["correlation_with_main_model"] > 0.8
    assert bench.score(scores, None).caveats == []
    with pytest.raises(ConfigError, match=r"correlate at -0\.\d+ .*negate"):
        build(id="negated", negate=True)


def test_masks_and_outcomes_that_do_not_fit_the_rows_are_refused_or_marked(make_card, tmp_path):
    task = {"task": "linear_datamodeling", "task_args": {"subsets": 40}}
    origin = Benchmark.train(make_card(id="origin", **task))
    stored = load_tensors(origin.path / "subsets.safetensors")
    masks, outcomes = stored["masks"], margins(stored["logits"], origin.eval_dataset.labels)

    def caveats(name, masks, outcomes):
        torch.save({"masks": masks, "outcomes": outcomes}, path := tmp_path / f"{name}.pt")
        truth = {"truth": {"masks": path, "outcomes": path, "credit": "Bae"}}
        bench = Benchmark.train(make_card(id=name, **task | {"task_args": truth}))
        return " ".join(Benchmark.load_pretrained(bench.path).evaluate(Random).caveats)

    assert caveats("right", masks, outcomes) == ""
    assert "training rows may be in another order" in caveats("rows", masks.flip(1), outcomes)
    assert "order of queries may be wrong" in caveats("queries", masks, outcomes.flip(2))
    with pytest.raises(ConfigError, match="invert them"):
        caveats("inverted", ~masks, outcomes)


def test_masks_without_classes_to_check_them_by_are_marked(card):
    numbers = card() | {"objective": "regression"}
    numbers["model"]["args"]["num_outputs"] = 1
    caveats = Benchmark.train(numbers).evaluate(Random).caveats
    assert any("cannot be checked without classes" in each for each in caveats)
