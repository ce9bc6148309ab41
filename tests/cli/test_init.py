import csv
import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
from jsonschema import Draft202012Validator
from sklearn.datasets import load_diabetes, load_digits, load_iris

from tdahub import Benchmark
from tdahub.cli import main
from tdahub.config.card import load_card
from tdahub.config.documents import read_yaml
from tdahub.explainers import GradDot
from tdahub.scaffold.card_schema import card_schema
from tests.tiny_models import INSTRUCTIONS, reviews, tiny_bert, tiny_llama

SCHEMA = Draft202012Validator(card_schema())
IRIS = load_iris()
COLUMNS = ["sepal length", "sepal width", "petal length", "petal width"]


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["tdahub", *arguments])
        with pytest.raises(SystemExit) as stopped:
            main()
        printed = capsys.readouterr()
        assert (stopped.value.code or 0) == status, printed.err
        return printed

    return run


def write(name, header, rows, **form):
    with open(name, "w", newline="", encoding="utf-8") as file:
        csv.writer(file, **form).writerows([header, *rows])


def write_iris(name="iris.csv", columns=COLUMNS, **form):
    pairs = enumerate(zip(IRIS.data.tolist(), IRIS.target, strict=True))
    rows = [[k, *row, y + 1, IRIS.target_names[y]] for k, (row, y) in pairs]
    write(name, ["Id", *columns, "code", "species"], rows, **form)


def follow(run, *arguments):
    """Run init and the commands that it prints, and return the benchmark and the scores."""
    printed = run("init", *arguments)
    SCHEMA.validate(read_yaml(Path(printed.out.strip())))
    build, evaluate = (shlex.split(line)[1:] for line in printed.err.splitlines()[-2:])
    bench = Benchmark.load_pretrained(run(*build).out.strip())
    return bench, json.loads(run(*evaluate, "--json", "--max-eval-n", "8").out)


@pytest.mark.parametrize("task", ["mislabeling_detection", "subclass_detection"])
def test_a_table_is_built_and_evaluated_with_no_edit(run, task):
    write_iris()
    bench, scores = follow(run, "iris.csv", "--task", task, "--out", "my cards/it's.yaml")
    assert load_card("my cards/it's.yaml").train_dataset.input == COLUMNS
    assert bench.class_names == ["setosa", "versicolor", "virginica"]
    assert bench.sanity_check()["eval_accuracy"] > 0.8
    assert {"grad_dot", "ekfac"} <= scores.keys()


def test_a_bundle_follows_the_rows_and_not_their_file(run, tmp_path):
    write_iris()
    first, _ = follow(run, "iris.csv", "--id", "iris")
    write_iris("Copy.tsv", [name.upper() for name in COLUMNS], delimiter="\t")
    run("init", "Copy.tsv", "--id", "iris", "--out", "second.yaml")
    second = run("build", "second.yaml", "--out", "elsewhere").out.strip()
    Path("Copy.tsv").unlink()
    assert Benchmark.load_pretrained(second).fingerprint == first.fingerprint
    texts = [path.read_bytes() for path in first.path.rglob("*") if path.is_file()]
    assert not any(word.encode() in text for text in texts for word in (tmp_path.name, "iris.csv"))
    Path("iris.csv").write_text(Path("iris.csv").read_text().replace("5.1", "5.2", 1))
    assert "changed" in run("build", "card.yaml", status=1).err


def test_a_last_column_of_measurements_is_regression(run):
    x, y = load_diabetes(return_X_y=True, scaled=False)
    write("rows.csv", ["decade", "bmi", "progress"], np.c_[x[:, 0] // 10 * 10, x[:, 2], y].tolist())
    assert "this is regression" in run("init", "rows.csv").err
    card = load_card("card.yaml")
    assert (card.objective.name, card.task) == ("regression", "linear_datamodeling")
    assert (card.train_dataset.label, card.model.args["num_outputs"]) == ("progress", 1)
    brief = {"task_args": card.task_args | {"subsets": 4}, "training": {"epochs": 1}}
    result = Benchmark.train(card.model_dump(exclude_none=True) | brief).evaluate(
        GradDot, max_eval_n=8
    )
    assert -1 <= result["noise_ceiling"] <= 1


def test_a_passenger_list_gets_a_card_that_fills_its_gaps(run):
    rng = np.random.default_rng(0)
    ages = ["" if k % 5 == 0 else rng.integers(80) for k in range(90)]
    tickets = [f"{'PC ' * (k % 3 == 0)}{rng.integers(10**5)}" for k in range(90)]
    cabins = [f"C{k}" * (k % 4 == 0) for k in range(90)]
    rows = zip([0, 1] * 45, ages, tickets, cabins, ["S", "C", "?"] * 30, strict=True)
    write("rows.csv", ["Survived", "Age", "Ticket", "Cabin", "Port"], rows)
    assert "training rows' median" in run("init", "rows.csv", "--objective", "binary").err
    card = load_card("card.yaml")
    assert (card.train_dataset.input, card.train_dataset.missing) == (["Age", "Port"], "fill")
    assert (card.model.args["in_features"], card.model.args["num_outputs"]) == (4, 1)


def test_a_file_without_a_header_loses_no_row(run):
    rows = [[("ham", "spam")[label], text] for text, label in reviews(40)]
    write("sms.txt", rows[0], rows[1:], delimiter="\t")
    assert "--no-header" in run("init", "sms.txt", status=1).err
    counts = run("init", "sms.txt", "--no-header", "--label", "column_1").err
    assert sum(map(int, re.search(r"(\d+) training rows and (\d+)", counts).groups())) == 40


def test_column_names_stay_text(run):
    names = ["no", "1e3", 'a: "b" # c\u2028seed: 1', "[bold]$(x)\x1b[0m", "null"]
    rows = np.random.default_rng(0).normal(size=(40, 4))
    lines = [dict(zip(names, [*row, k % 2], strict=True)) for k, row in enumerate(rows)]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, lines)))
    said = run("init", "rows.jsonl", *(f"--input={name}" for name in names[:4])).err
    card = load_card("card.yaml")
    assert (card.train_dataset.input, card.train_dataset.label) == (names[:4], "null")
    assert (card.seed, "\x1b" in said, "[bold]" in said) == (42, False, True)


def test_text_gets_an_encoder(run):
    rows = [[text, label, ("bad", "good")[label]] for text, label in reviews(40)]
    write("reviews.csv", ["review", "label", "label_text"], rows)
    run("init", "reviews.csv", "--out", "default.yaml")
    card = load_card("default.yaml")
    assert card.train_dataset.input == ["review"]
    assert card.model.args["pretrained"] == "sentence-transformers/all-MiniLM-L6-v2"
    bench, scores = follow(run, "reviews.csv", "--pretrained", tiny_bert("encoder"))
    assert not set(bench.train_dataset.texts) & set(bench.eval_dataset.texts)
    assert "grad_dot" in scores


@pytest.mark.parametrize("form", INSTRUCTIONS)
def test_instruction_data_gets_a_card_that_learns_its_answers(run, form):
    Path("rows.json").write_text(json.dumps(INSTRUCTIONS[form]))
    run("init", "rows.json", "--task", "top_k_cardinality")
    SCHEMA.validate(card := read_yaml(Path("card.yaml")))
    kept = {k: v for k, v in card["model"]["args"].items() if k in ("head", "chat_template")}
    card["model"]["args"] = kept | {"pretrained": tiny_llama("llama")}
    bench = Benchmark.train(card | {"training": {"epochs": 1}})
    inputs, targets = bench.train_dataset[0]
    read, learnt = map(bench.tokenizer.decode, (inputs["input_ids"], targets[targets != -100]))
    has_tools = form in ("sharegpt", "openai")
    assert ("dull" in read, "dull" in learnt, "bad" in learnt) == (True, False, True)
    assert ("film" in learnt, "the film" in read) == (has_tools, has_tools)


@pytest.mark.parametrize(("tint", "model"), [(1, "lenet"), (0, "resnet9")])
def test_an_image_folder_gets_a_fitting_model(run, tint, model):
    digits = load_digits(n_class=2)
    for row in range(16):
        path = Path("images", ("train", "val")[row >= 10], str(digits.target[row]), f"{row}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        pixels = (digits.images[row, :, :, None] * [15, 15, 15 * tint]).astype(np.uint8)
        PIL.Image.fromarray(pixels).resize((8 + row, 8)).save(path)
    bench, _ = follow(run, "images")
    shutil.rmtree("images")
    bench = Benchmark.load_pretrained(bench.path)
    assert (bench.config.model.name, len(bench.train_dataset)) == (model, 10)


def test_a_file_is_never_overwritten(run):
    write_iris()
    Path("card.yaml").write_text("mine")
    assert "exists already" in run("init", "iris.csv", status=1).err
    assert Path("card.yaml").read_text() == "mine"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--label", "specis"], "Did you mean 'species'"),
        (["--label", "petal width", "--objective", "classification"], "not class numbers"),
        (["--label", "petal width", "--task", "class_detection"], "regression has none"),
        (["--objective", "binary"], "needs two classes"),
        (["--objective", "regresion"], "Did you mean 'regression'"),
        (["--missing", "mean"], "'fill' or 'drop'"),
        (["--input", "species", "--label", "species"], "other than its label"),
        (["--task", "mrr"], "writes no card"),
        (["--task", "shortcut_detection"], "images or text"),
        (["--held-out", "20"], "between 0 and 1"),
        (["--eval", "iris.csv"], "names the training data"),
        (["--id", "../up"], "id: "),
        (["--decimal", ";"], "decimal"),
    ],
)
def test_a_bad_option_writes_nothing(run, options, message):
    write_iris()
    assert message in run("init", "iris.csv", *options, status=1).err
    assert not Path("card.yaml").exists()


@pytest.mark.parametrize("form", ["{:02}.03.2024", "2024-03-{:02}", "3/{}/24 09:30"])
def test_a_column_of_dates_is_left_out_by_name(run, form):
    pairs = enumerate(zip(IRIS.data.tolist(), IRIS.target, strict=True))
    rows = [[form.format(1 + k % 28), *row, y] for k, (row, y) in pairs]
    write("iris.csv", ["Date", *COLUMNS, "label"], rows)
    assert '"Date" holds dates' in run("init", "iris.csv").err
    assert read_yaml(Path("card.yaml"))["model"]["args"]["in_features"] == 4
