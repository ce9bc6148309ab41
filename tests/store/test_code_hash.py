import importlib
import os
import subprocess
import sys
import threading
from functools import partial, wraps

import pydantic
import pytest

from tdahub.errors import ConfigError
from tdahub.store import code_pickler
from tdahub.store.code_hash import hash_code, pin_code, read_code, running
from tests.store.cells import EDITS, defined, run_cell

pytestmark = pytest.mark.filterwarnings("error:.*cannot be pickled")


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_counts_and_a_comment_does_not(name):
    commented = defined(name, 0, before="# A comment\n" * 300)
    assert hash_code(defined(name, 0)) == hash_code(commented) != hash_code(defined(name, 1))


def test_hashes_are_the_same_in_another_process():
    names = [name for name in EDITS if name != "transformer_config"]  # which is slow to import
    code = (
        "from tdahub.store.code_hash import hash_code; from tests.store.cells import defined\n"
        f"print(*(hash_code(defined(name, 0)) for name in {names[::-1]}))"
    )
    env = os.environ | {"PYTHONHASHSEED": "7", "PYTHONPATH": os.pathsep.join(sys.path)}
    other = subprocess.check_output([sys.executable, "-c", code], env=env, text=True).split()
    assert dict(zip(names[::-1], other, strict=True)) == {
        name: hash_code(defined(name, 0)) for name in names
    }


def test_equal_strings_and_tuples_count_alike_whether_or_not_they_are_one_object():
    one = ("".join(["a", "b"]),)
    assert hash_code([one, one]) == hash_code([one, ("".join(["a", "b"]),)])


RECORDING = """
def f(seed):
    global calls
    calls += 1
    CONFIG["seed"] = seed
    CONFIG.pop("once", None)
    losses.append(np.float64(RNG.random()))
"""
STATE = "calls, losses, CONFIG, RNG = 0, [], {'lr': 0.1, 'once': 1}, np.random.default_rng(0)\n"


def run(function, *arguments):
    with running(function):
        function(*arguments)
    return hash_code(function)


def test_what_code_changes_itself_is_no_edit_and_is_named(capsys):
    scope = run_cell(STATE + RECORDING)
    before = hash_code(scope["f"])
    assert run(scope["f"], 1) == run(scope["f"], 2) == before
    assert "calls, losses" in capsys.readouterr().err
    assert hash_code(run_cell("# again" + RECORDING, scope)["f"]) == before
    assert hash_code(run_cell("losses = []", scope)["f"]) == before


def test_an_edit_after_a_run_has_the_hash_that_it_has_in_a_new_process():
    scope = run_cell(STATE + RECORDING)
    before = run(scope["f"], 1)
    scope["CONFIG"]["lr"] = 0.2
    fresh = run_cell(STATE.replace("0.1", "0.2") + RECORDING)
    assert hash_code(fresh["f"]) == hash_code(scope["f"]) != before


def test_a_rate_that_the_user_sets_counts_though_a_run_had_decayed_to_it():
    scope = run_cell("lr = 0.1\ndef f():\n global lr\n lr /= 2")
    before = run(scope["f"])
    assert hash_code(run_cell("lr = 0.05", scope)["f"]) != before


def test_what_other_code_changes_is_an_edit():
    scope = run_cell("C = {'k': 1}\ndef f(): return C['k']\ndef g(): C['k'] = 2")
    before = hash_code(scope["f"])
    run(scope["g"])
    assert hash_code(scope["f"]) != before


@pytest.fixture
def write(tmp_path, monkeypatch):
    """``write(name=text)`` saves modules, and forgets those that were imported."""
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    written = set()

    def save(folder=tmp_path, **modules):
        folder.mkdir(exist_ok=True)
        monkeypatch.syspath_prepend(folder)
        for name, text in modules.items():
            (folder / f"{name}.py").write_text(text)
        written.update(modules)
        for name in written:
            sys.modules.pop(name, None)

    yield save
    save()


HELPER = "import time\nSTARTED = time.time()\nBY = 1\ndef g(): return BY + 0\n"


@pytest.mark.parametrize(
    "cell",
    [
        "from helper import g\ndef f(): return g()",
        "import helper\ndef f(): return helper.g()",
        "import helper\nNAME = 'g'\ndef f(): return getattr(helper, NAME)()",
        "def f():\n from helper import g\n return g()",
    ],
)
def test_a_users_module_counts_by_its_file_and_by_what_is_loaded(write, tmp_path, cell):
    def hashed(text):
        write(helper=text)
        return hash_code(run_cell(cell)["f"])

    edited = HELPER.replace("+ 0", "+ 1")
    assert hashed(HELPER + "unused = 1") != hashed(HELPER) == hashed("# A comment\n" + HELPER)
    before = hashed(HELPER)
    sys.modules["helper"].BY = 2
    assert hash_code(run_cell(cell)["f"]) != before
    hashed(HELPER)
    (tmp_path / "helper.py").write_text(edited)  # and the earlier code is still what runs
    assert hash_code(run_cell(cell)["f"]) != hashed(edited)


def test_values_and_modules_that_code_reaches_without_naming_them_are_not_missed(write):
    write(helper="sign = 1")
    listing = run_cell("import helper\ndef f(): return vars(helper)")["f"]
    before = hash_code(listing)
    sys.modules["helper"].sign = -1
    assert hash_code(listing) != before
    importing = run_cell("import importlib\ndef f(name): return importlib.import_module(name)")
    assert "imports by a name" in read_code(importing["f"]).unread


def test_a_log_or_a_note_of_a_folder_in_an_argument_is_no_input(tmp_path):
    log = tmp_path / "log.txt"
    log.write_text("one")
    arguments = [run_cell(f"def f(): open({str(log)!r}, 'a')")["f"], partial(print, str(tmp_path))]
    before = read_code(arguments, files=True)
    log.write_text("two")
    assert (read_code(arguments, files=True), before.unread) == (before, "")


def test_installed_code_counts_by_the_files_of_its_own_package(write, tmp_path):
    hashes = []
    for by in (1, 1, 2):
        write(tmp_path / "site-packages", plugin=f"def f(): return {by}")
        code_pickler.hash_package.cache_clear()  # as a new process starts
        hashes.append(hash_code(importlib.import_module("plugin").f))
    assert code_pickler.is_library("plugin")
    assert hashes[0] == hashes[1] != hashes[2]


def test_what_cannot_be_pickled_is_named_and_the_rest_still_counts():
    def holding(by):
        held = [threading.Lock(), by]
        return lambda: held

    with pytest.warns(UserWarning, match="type lock, which cannot be pickled.*pin_code"):
        hash_code(holding(1))
    assert read_code(holding(1)) == read_code(holding(1)) != read_code(holding(2))


def test_pinned_code_counts_by_its_version_wherever_it_is_reached():
    def caller(version, by):
        lock = threading.Lock()
        pinned = pin_code(version=version)(lambda: (lock, by))
        return lambda: pinned()

    assert hash_code(caller(1, 1)) == hash_code(caller(1, 2)) != hash_code(caller(2, 1))


def test_a_pin_does_not_cover_a_subclass_a_wrapper_or_the_arguments_of_a_partial():
    base, function = pin_code(version=1)(type("Base", (), {})), pin_code(version=1)(lambda by: by)
    for make in (
        lambda by: type("Child", (base,), {"by": by}),
        lambda by: wraps(function)(lambda: by),
        lambda by: partial(function, by),
    ):
        assert hash_code(make(1)) == hash_code(make(1)) != hash_code(make(2))


@pytest.mark.parametrize(
    ("version", "code"), [(None, lambda: 0), (1, threading.Thread), (1, threading.Event().set)]
)
def test_a_pin_needs_a_version_and_code_of_ones_own(version, code):
    with pytest.raises(ConfigError, match="version must be|of your own"):
        pin_code(version=version)(code)


def test_the_values_of_a_captured_pydantic_object_count():
    class Settings(pydantic.BaseModel):
        lr: float

    def capturing(settings):
        return lambda: settings.lr

    first, same, other = (hash_code(capturing(Settings(lr=lr))) for lr in (1, 1, 2))
    assert first == same != other
