"""`list`, `info` and `verify`, and how the program starts and fails."""

import json
import re
import shutil
import subprocess
import sys

from typer.testing import CliRunner

from tdahub.cli import app
from tdahub.config.builtin import builtin_cards, builtin_suites


def output(*arguments):
    return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout


def test_help_and_list_import_nothing_heavy():
    script = (
        "import sys, tdahub, tdahub.cli\n"
        "for words in (['--help'], ['list']): tdahub.cli.app(words, standalone_mode=False)\n"
        "assert not {'torch', 'datasets', 'transformers'} & set(sys.modules)"
    )
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert "evaluate" in run.stdout


def test_list_shows_every_card_and_whether_it_is_built(digits):
    digits("class_detection")
    table, *suites = output("list").split("\n\n")
    lines = {line.split()[0]: re.split(r"  +", line)[1:] for line in table.splitlines()[1:]}
    assert [*lines, *(suite.split()[0] for suite in suites)] == [
        *builtin_cards(),
        *builtin_suites(),
    ]
    assert lines["digits_class_detection"] == ["built", "class_detection", "mlp", "1,200", "fails"]
    assert lines["cifar_class_detection"][0] == "needs build"
    assert "grad_dot" in output("list", "--explainers").split()
    assert "class_detection (official)" in output("list", "--metrics")


def test_info_describes_a_bundle_and_builds_nothing(digits):
    bench = digits("shortcut_detection")
    facts = json.loads(output("info", "digits_shortcut_detection", "--json"))
    assert facts["fingerprint"] == bench.fingerprint
    assert facts["sanity_check"] == bench.sanity_check()
    assert "not built yet" in output("info", "cifar_class_detection")
    shipped = json.loads(output("info", "digits_removal_6", "--json"))
    assert shipped["origin"] == "shipped with tdahub"
    assert shipped["sanity_check"]["train_accuracy"] > 0.9


def test_verify_reports_damage_in_one_message_with_status_one(digits, tmp_path):
    folder = shutil.copytree(digits("class_detection").path, tmp_path / "copy")
    assert "is intact" in output("verify", str(folder))
    (folder / "truth.safetensors").unlink()
    command = [sys.executable, "-m", "tdahub", "verify", folder]
    run = subprocess.run(command, capture_output=True, text=True)
    assert (run.returncode, run.stdout, run.stderr.count("\n")) == (1, "", 1)
    assert "truth.safetensors is missing" in run.stderr
