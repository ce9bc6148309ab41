import json
import os
import random
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
import yaml
from markdown_it import MarkdownIt

from tdahub import Benchmark, register_model
from tdahub.benchmarks.downstream_eval import ClassDetection, ShortcutDetection
from tdahub.errors import ConfigError, IntegrityError, TdahubError
from tdahub.explainers import GradDot

DIGITS = {"source": "builtin:digits", "split": "test"}


def test_a_card_gives_the_same_fingerprint_wherever_it_is_saved(make_card, tmp_path):
    first = Benchmark.train(make_card())
    torch.manual_seed(5)
    elsewhere = make_card(bench_save_dir=tmp_path / "b", repo_id="a/b", task_args={"k": 1})
    assert Benchmark.train(elsewhere).fingerprint == first.fingerprint
    assert Benchmark.train(make_card(bench_save_dir=tmp_path, seed=1)).fingerprint != (
        first.fingerprint
    )


def test_training_and_loading_leave_the_callers_random_state(make_card):
    def state():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    before = state()
    Benchmark.load_pretrained(Benchmark.train(make_card()).path).sanity_check()
    assert state() == before


def test_the_same_card_returns_its_bundle_and_another_never_overwrites_it(make_card):
    manifest = Benchmark.train(make_card()).path / "manifest.json"
    written = manifest.stat().st_mtime_ns
    assert Benchmark.train(make_card()).path == manifest.parent
    with pytest.raises(ConfigError, match="differs in seed"):
        Benchmark.train(make_card(seed=1))
    assert manifest.stat().st_mtime_ns == written


def test_a_folder_of_other_files_is_never_overwritten(make_card, tmp_path):
    (tmp_path / "out/small").mkdir(parents=True)
    (tmp_path / "out/small/notes.txt").write_text("mine")
    with pytest.raises(ConfigError, match="not a finished bundle"):
        Benchmark.train(make_card())
    assert (tmp_path / "out/small/notes.txt").read_text() == "mine"


def test_from_config_finds_what_train_built_and_never_trains(make_card, tmp_path):
    with pytest.raises(ConfigError, match="has not been built"):
        Benchmark.from_config(make_card())
    built = Benchmark.train(make_card(), use_pid=True)
    assert built.path == tmp_path / "out" / f"small_{os.getpid()}"
    (tmp_path / "card.yaml").write_text(yaml.safe_dump(make_card()))
    assert Benchmark.from_config(tmp_path / "card.yaml").fingerprint == built.fingerprint
    with pytest.raises(ConfigError, match="differs in seed"):
        Benchmark.from_config(make_card(seed=1))


def test_a_subclass_refuses_another_task_before_training(make_card, tmp_path):
    with pytest.raises(ConfigError, match="Use ClassDetection"):
        ShortcutDetection.train(make_card())
    assert not (tmp_path / "out").exists()
    bench = Benchmark.train(make_card())
    assert type(bench) is ClassDetection
    with pytest.raises(ConfigError, match="Use ClassDetection"):
        ShortcutDetection.load_pretrained(bench.path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"bench_save_dir": None}, "no bench_save_dir"),
        ({"task": "class_detction"}, "Did you mean 'class_detection'"),
        ({"task_args": {"size": 3}}, "unknown key 'size'"),
        ({"model": {"name": "lenet"}}, r"cannot read inputs of shape \[1, 8, 8\]"),
        ({"model": {"name": "linear", "args": {"in_features": 64, "num_outputs": 3}}}, "3 outputs"),
        ({"eval_dataset": {**DIGITS, "transforms": [{"resize": 9}]}}, r"are \[1, 9, 9\]"),
        ({"eval_dataset": {**DIGITS, "split": "dev"}}, "no split 'dev'"),
        (
            {
                "task": "shortcut_detection",
                "task_args": {"size": 1, "position": [4, 4], "color": 0.5, "min_queries": 100},
            },
            "too few queries",
        ),
    ],
)
def test_a_card_that_gives_no_benchmark_leaves_no_bundle(make_card, tmp_path, changes, message):
    with pytest.raises(TdahubError, match=message):
        Benchmark.train(make_card(**changes))
    assert not list(tmp_path.rglob("manifest.json"))


def test_an_unusable_device_is_named(make_card):
    with pytest.raises(ConfigError, match="'cuda:99' cannot be used"):
        Benchmark.train(make_card(), device="cuda:99")


def test_a_registered_model_builds_with_validation_and_loads(make_card):
    @register_model("test_building_net")
    def net(width):
        layers = torch.nn.Linear(64, width), torch.nn.BatchNorm1d(width), torch.nn.Linear(width, 10)
        return torch.nn.Sequential(torch.nn.Flatten(), *layers)

    model = {"name": "test_building_net", "args": {"width": 16}}
    path = Benchmark.train(make_card(model=model, val_dataset={**DIGITS, "offset": 400})).path
    bench = Benchmark.load_pretrained(path)
    evidence = json.loads((path / "evidence.json").read_text())
    assert bench.sanity_check() == evidence["sanity_check"]
    assert evidence["training"][-1]["val_accuracy"] == bench.sanity_check()["val_accuracy"] > 0.8
    assert len(bench.checkpoints) == 2


def test_an_architecture_that_changed_since_the_build_is_refused(make_card):
    activation = torch.nn.ReLU

    @register_model("test_building_changing")
    def net():
        layers = torch.nn.Linear(64, 16), activation(), torch.nn.Linear(16, 10)
        return torch.nn.Sequential(torch.nn.Flatten(), *layers)

    bench = Benchmark.train(make_card(model={"name": "test_building_changing"}))
    activation = torch.nn.Tanh
    for use in (lambda: Benchmark.load_pretrained(bench.path), lambda: bench.evaluate(GradDot)):
        with pytest.raises(IntegrityError, match="does not give the logits"):
            use()


def test_a_bundle_holds_no_local_path_and_its_readme_shows_text_as_text(make_card, tmp_path):
    hostile = "<script>x</script> [a](http://b.example) ![c](d) **e** `f` | # g"
    bench = Benchmark.train(make_card(description=hostile))
    for path in bench.path.rglob("*.*"):
        assert str(tmp_path).encode() not in path.read_bytes()
    _, metadata, body = (bench.path / "README.md").read_text().split("---\n", 2)
    assert "tdahub" in yaml.safe_load(metadata)["tags"]
    assert bench.fingerprint in body
    escaped = hostile.replace("<", "&lt;").replace(">", "&gt;")
    assert f"<p>{escaped}</p>" in MarkdownIt().render(body)


def test_a_killed_build_does_not_load_and_resumes_without_training_again(make_card, tmp_path):
    killed_at_the_manifest = (
        "import json, os, sys\n"
        "from tdahub.benchmarks import Benchmark\n"
        "from tdahub.benchmarks.build import builder\n"
        "builder.finish_bundle = lambda *_: os.kill(os.getpid(), 9)\n"
        "Benchmark.train(json.loads(sys.argv[1]))"
    )
    run = subprocess.run([sys.executable, "-c", killed_at_the_manifest, json.dumps(make_card())])
    assert run.returncode == -signal.SIGKILL
    (unfinished,) = (path for path in (tmp_path / "out").iterdir() if path.is_dir())
    for folder in (unfinished, tmp_path / "out/small"):
        with pytest.raises(TdahubError):
            Benchmark.load_pretrained(folder)
    trained = max((unfinished / "checkpoints").iterdir()).stat().st_mtime_ns

    resumed = Benchmark.train(make_card())
    assert resumed.checkpoints[-1].stat().st_mtime_ns == trained
    assert resumed.fingerprint == Benchmark.train(make_card(bench_save_dir=tmp_path)).fingerprint


def test_two_processes_that_build_one_builtin_name_share_one_bundle(digits, tmp_path):
    load = (
        "from tdahub import Benchmark\n"
        "print(Benchmark.load_pretrained('digits_class_detection').fingerprint)"
    )
    runs = [
        subprocess.Popen(
            [sys.executable, "-c", load],
            env={**os.environ, "TDAHUB_HOME": str(tmp_path)},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for _ in range(2)
    ]
    printed, notices = zip(*(run.communicate() for run in runs), strict=True)
    assert {line.strip() for line in printed} == {digits("class_detection").fingerprint}
    assert "".join(notices).count("Building digits_class_detection") == 1
    assert len(list(tmp_path.rglob("manifest.json"))) == 1


def test_an_unknown_name_offers_the_nearest():
    with pytest.raises(ConfigError, match="Did you mean 'digits_class_detection'"):
        Benchmark.load_pretrained("digits_class_detecton")


def test_a_card_of_hours_is_not_built_unasked():
    with pytest.raises(ConfigError, match="tdahub build cifar_class_detection"):
        Benchmark.load_pretrained("cifar_class_detection")


def test_an_mnist_card_builds_from_the_mirror_and_then_loads_without_it(
    mirror, tmp_path, monkeypatch
):
    path = Benchmark.load_pretrained("mnist_class_detection", tmp_path).path
    monkeypatch.delenv("TDAHUB_DATA_MIRROR")
    bench = Benchmark.load_pretrained(path, offline=True)
    image, label = bench.train_dataset[0]
    assert (image.shape, image.min(), image.max(), label) == ((1, 28, 28), -1, 1, 5)
    assert bench.sanity_check()["eval_accuracy"] > 0.9
    assert bench.evaluate(GradDot, max_eval_n=100)["score"] > 0.7
