import inspect
import re

import pytest

from tdahub import Benchmark, Comparison
from tdahub.benchmarks import SuiteComparison
from tdahub.leaderboard import Leaderboard
from tests.public_api import broken, current, listed, shown


def test_everything_in_the_listing_still_takes_the_calls_that_it_took():
    assert len(listed()) > 200
    assert broken(listed(), current()) == []


def test_all_that_the_manual_shows_is_listed():
    assert broken(shown(), listed()) == [], "If that is meant: python -m tests.public_api"


@pytest.mark.parametrize("cls", [Benchmark, Comparison, SuiteComparison, Leaderboard])
def test_a_main_class_names_every_argument_in_its_methods_docstring(cls):
    unexplained = [
        f"{name}({argument})"
        for name, method in inspect.getmembers(cls)
        if name[0] != "_" and callable(method)
        for argument in inspect.signature(method).parameters
        if argument != "self" and not re.search(rf"\b{argument}\b", method.__doc__ or "")
    ]
    assert unexplained == []


@pytest.mark.parametrize(
    ("new", "breaks"),
    [
        ("(a, b=1, *, c=None)", False),
        ("(a, b=1, d=2, *, c=None, e=3, **more)", False),
        ("(a=0, b=1, c=None)", False),
        ("(a, b=2, *, c=None)", False),
        ("(a, b, *, c=None)", True),
        ("(a, d=2, b=1, *, c=None)", True),
        ("(a, *, b=1, c=None)", True),
        ("(a, b=1, *, c=None, d)", True),
        ("(a, b=1)", True),
        ("", True),
    ],
)
def test_a_signature_may_grow_but_not_change(new, breaks):
    assert bool(broken({"f": "(a, b=1, *, c=None)"}, {"f": new})) == breaks
