import hashlib
import html
import json
import re
import runpy
import shlex
import sys
from pathlib import Path
from urllib.request import urlopen

import numpy as np
import pytest
import torch
import yaml
from safetensors.numpy import load_file
from typer.testing import CliRunner

from tdahub.cli import app
from tdahub.cli.evaluate import parse_methods
from tdahub.errors import ConfigError
from tdahub.explainers import EKFAC, GradDot
from tdahub.hub.repo import Repo
from tdahub.leaderboard import Leaderboard
from tests.leaderboard.boards import QUERIES, built, fitted

ROOT = Path(__file__).parents[2]


def run(command, user=None):
    result = CliRunner().invoke(app, command, env={"HF_TOKEN": user}, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def grad_dot_in_numpy(folder):
    """The margin's gradient against the loss's, for a linear model, from the exported files."""
    about = json.loads((folder / "export.json").read_text())
    weights = {k.split(".")[-1]: v for k, v in load_file(folder / about["checkpoints"][-1]).items()}
    train, queries = np.load(folder / "train.npz"), np.load(folder / "queries.npz")
    x, q = (data["inputs"].reshape(-1, 64).astype(float) for data in (train, queries))
    p, r = (np.exp(rows @ weights["weight"].T + weights["bias"]) for rows in (x, q))
    labels, targets = np.eye(10)[train["labels"]], np.eye(10)[queries["targets"]]
    r *= 1 - targets
    by_logit = (targets - r / r.sum(1, keepdims=True)) @ (labels - p / p.sum(1, keepdims=True)).T
    return {"attributions": by_logit * (q @ x.T + 1), "query_ids": queries["query_ids"]}


def test_the_whole_path_on_the_hub(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lds, queries = built("lds"), built("lds").queries(QUERIES)
    for name in ("lds", "classes"):
        run(f"push {built(name).path} alice/{name}", "alice")
    run(f"leaderboard push-sealed {lds.path}.sealed alice/sealed", "alice")
    pinned = run("leaderboard init alice/board alice/lds alice/classes --max-eval-n 40", "alice")
    assert re.search("lds: sealed.*\nclasses: open.* at most 52,416 bytes", pinned)

    assert "Pull request 1" in run("submit alice/board --name dot -e grad_dot", "bob")
    run("export alice/board")
    np.savez("numpy.npz", **grad_dot_in_numpy(Path("export/lds")))
    run(
        "submit alice/board --name 'In NumPy' --attributions lds=numpy.npz alice/classes=numpy.npz "
        "--seconds 2 --hyperparameter damping=1e-3 --version numpy=2.10 --models-trained 0",
        "carol",
    )
    np.savez("fitted.npz", attributions=fitted(lds, queries), query_ids=queries.ids)
    run("submit alice/board --name fitted --attributions lds=fitted.npz", "dave")
    assert (
        run("leaderboard review alice/board --sealed alice/sealed", "alice").count("accepted") == 3
    )
    assert (
        run("leaderboard review alice/board --sealed alice/sealed --json --workers 1", "alice")
        == "{}\n"
    )

    rows = {
        row["name"]: row for row in json.loads(run("leaderboard show alice/board --json"))["lds"]
    }
    expected = lds.evaluate(GradDot, max_eval_n=QUERIES)["score"]
    assert rows["In NumPy"]["public_score"] == pytest.approx(expected, abs=5e-4)
    assert rows["In NumPy"]["rank"] == rows["dot"]["rank"]
    assert [name for name, row in rows.items() if row["flagged"]] == ["fitted"]
    assert "fitted (flagged)" in run("leaderboard show alice/board")
    assert run("leaderboard render alice/board --space alice/page", "alice") == "leaderboard.html\n"
    space = Repo("alice/page", kind="space")
    assert space.files(space.resolve())["index.html"].holds(page := Path("leaderboard.html"))
    for said in ('"damping": 0.001', '"numpy": "2.10"', '"author": "carol"'):
        assert said in page.read_text()


def test_an_entrys_command_repeats_its_public_scores_and_its_link_gives_its_file(site):
    if site.place().folder:
        pinned = [built("lds"), built("classes")]
        Leaderboard.init(site.location, pinned, max_eval_n=QUERIES, location=site.location)
    site.submit("mine", EKFAC, {"damping": 1e-5, "curvature": "sampled", "rank": None}, seed=3)
    site.review()
    entry = site.board().to_dict()["entries"]["mine"]
    printed = json.loads(run([*shlex.split(entry["command"])[1:], "--json"]))
    expected = [site.rows("lds")["mine"]["public_score"], site.rows()["mine"]["score"]]
    assert [each["ekfac"]["values"]["score"] for each in printed.values()] == expected
    file = entry["files"]["lds"]
    with urlopen(file["url"] or Path(site.location, file["path"]).as_uri()) as stream:
        assert hashlib.sha256(stream.read()).hexdigest() == site.rows("lds")["mine"]["sha256"]


def test_a_submitters_words_stay_arguments_of_the_command(in_folder):
    said = {"arguments": {"a": "$(touch y)\n'"}, "seed": 0, "batch_size": None}
    in_folder.propose(in_folder.entry("a", run=said | {"explainer": "mine:Mine"}))
    in_folder.propose(in_folder.entry("b", run=said | {"explainer": "--report=x"}))
    assert [verdict.status for verdict in in_folder.review()] == ["accepted", "refused"]
    command = in_folder.board().to_dict()["entries"]["a"]["command"]
    setting = 'mine:Mine.a="$(touch y)\\n\'"'
    assert shlex.split(command)[3:7] == ["-e", "mine:Mine", "--set", setting]


class Takes(GradDot):
    def __init__(self, model, train_dataset, tag=None, rate=None, sizes=None): ...


@pytest.mark.parametrize(
    ("arguments", "repeats"),
    [
        ({"tag": "good \N{GRINNING FACE}", "rate": 1e-5, "sizes": [1, None, "no"]}, True),
        ({"tag": "<path>"}, False),
        ({"tag": {"inner": ["<secret>"]}}, False),
        ({"tag": "inf"}, False),
        ({"tag": "left\u202eright"}, False),
        ({"a; touch x": 1}, False),
    ],
)
def test_a_command_passes_the_entrys_own_arguments_or_is_not_given(in_folder, arguments, repeats):
    said = {"explainer": "mine:Mine", "arguments": arguments, "seed": 0, "batch_size": None}
    in_folder.propose(in_folder.entry("a", run=said))
    in_folder.review()
    command = in_folder.board().to_dict()["entries"]["a"]["command"]
    settings = [word for word in shlex.split(command or "") if word.startswith("mine:Mine.")]
    ((_, given),) = parse_methods([f"mine:Mine={__name__}:Takes"], settings).values()
    assert given == (arguments if repeats else {})
    assert bool(command) == repeats


def test_each_way_to_take_part_works_as_the_page_gives_it(on_hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", [*sys.path])
    monkeypatch.delitem(sys.modules, "mine", raising=False)
    blocks = re.findall("<pre>(.*?)</pre>", on_hub.board().render().read_text(), re.DOTALL)
    assert blocks[:2] == ["pip install .", "hf auth login"]
    for number, code in enumerate(map(html.unescape, blocks[2:])):
        if code.startswith("tdahub "):
            run(shlex.split(code.replace("ENTRY", f"entry-{number}"))[1:], "bob")
        else:
            Path("mine.py").write_text(code)
            runpy.run_path("mine.py")
    del sys.modules["mine"]
    assert [verdict.status for verdict in on_hub.review()] == ["accepted"] * 3


def test_export_of_a_benchmark_has_the_rows_as_trained_on_and_no_truth(digits, tmp_path):
    bench = digits("shortcut_detection")
    folder = Path(run(f"export {bench.path} --out {tmp_path} --max-eval-n 7").strip())
    train, queries = np.load(folder / "train.npz"), np.load(folder / "queries.npz")
    row = bench.train_dataset.transform_indices[0]
    assert torch.equal(torch.from_numpy(train["inputs"][row]), bench.train_dataset[row][0])
    assert queries["query_ids"].tolist() == bench.queries(7).ids.tolist()
    assert {path.name for path in folder.iterdir()} == {
        "train.npz", "queries.npz", "export.json", "checkpoints",
    }  # fmt: skip
    with pytest.raises(ConfigError, match="is a bundle"):
        run(f"export {bench.path} --out {bench.path.parent}")


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        ("submit {} --name a", "either an explainer"),
        ("submit {} --name a -e random --attributions lds=a.npz", "either an explainer"),
        ("submit {} --name a -e random -e grad_dot", "one explainer"),
        ("submit {} --name my method -e random", "in quotes"),
        ("submit {} --name a --attributions a.npz", "ID=FILE"),
        ("submit {} --name a --attributions lds=a.npz lds=b.npz", "twice"),
        ("submit {} --name a -e random --seconds 1,5", "takes a number"),
        ("submit {} --name a -e random --benchmark mnist", "not on this board"),
        ("export {} --max-eval-n 5", "fixes its queries"),
        ("leaderboard show {}/inbox", "not a leaderboard"),
        ("leaderboard review {}/missing", "not a leaderboard"),
    ],
)
def test_a_wrong_command_says_what_to_do(in_folder, command, reason):
    with pytest.raises(ConfigError, match=reason):
        run(command.format(in_folder.location))


def test_a_board_with_no_entries_shows_and_renders(in_folder):
    assert json.loads(run(f"leaderboard show {in_folder.location} --json")) == {
        "lds": [],
        "classes": [],
    }
    assert "classes (open)" in run(f"leaderboard show {in_folder.location}")
    page = Path(run(f"leaderboard render {in_folder.location}").strip())
    assert "No entries yet" in page.read_text()


def test_the_scheduled_job_reviews_and_publishes(on_hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    job = yaml.safe_load((ROOT / "examples/leaderboard_review.yml").read_text())["jobs"]["review"]
    run(f"leaderboard push-sealed {on_hub.sealed} alice/sealed", "alice")
    on_hub.submit("mine")
    for step in job["steps"]:
        if step.get("run", "").startswith("tdahub "):
            command = step["run"].replace("my-org", "alice")
            run(shlex.split(command)[1:], "alice")
    space = Repo("alice/leaderboard", kind="space")
    head = space.resolve()
    assert b'data-name="mine"' in space.read(head, "index.html", space.files(head)["index.html"])


def test_the_fill_script_fills_a_board(in_folder, monkeypatch):
    monkeypatch.setattr("sys.argv", ["", in_folder.location, "--explainers", "GradCos", "--fitted"])
    runpy.run_path(str(ROOT / "scripts/fill_leaderboard.py"), run_name="__main__")
    assert {name: row["flagged"] for name, row in in_folder.rows("lds").items()} == {
        "GradCos": False,
        "Least squares on the public truth": True,
    }
