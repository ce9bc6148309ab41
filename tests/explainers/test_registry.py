import sys

import pytest

from tdahub import explainers
from tdahub.errors import ExplainerError
from tdahub.explainers.registry import EXPLAINERS, resolve_explainer

SOURCE = "class Mine:\n    def explain(self, test_data, targets): ...\n"


def test_every_name_resolves_and_every_native_explainer_has_one():
    classes = {name: resolve_explainer(name).__name__ for name in EXPLAINERS.names()}
    assert all(cls.lower() == name.replace("_", "") for name, cls in classes.items())
    assert set(explainers.__all__) - set(classes.values()) == {
        "Explainer",
        "Gradients",
        "GradientOptions",
        "GradientBatch",
    }


@pytest.mark.parametrize("name", ["trac_in", "tracin", "TracIn"])
def test_case_and_word_breaks_do_not_matter(name):
    assert resolve_explainer(name) is explainers.TracIn


def test_a_class_is_found_in_the_working_directory(tmp_path, monkeypatch):
    (tmp_path / "local_method.py").write_text(SOURCE)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)
    assert resolve_explainer("local_method:Mine").__module__ == "local_method"


def test_an_entry_point_adds_a_name_but_cannot_replace_one(tmp_path, monkeypatch):
    (tmp_path / "plugin_method.py").write_text(SOURCE)
    info = tmp_path / "plugin-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: plugin\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[tdahub.explainers]\nmine = plugin_method:Mine\nrandom = plugin_method:Mine\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert EXPLAINERS.names()[-1] == "mine"
    assert resolve_explainer("mine").__module__ == "plugin_method"
    assert resolve_explainer("random") is explainers.Random


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("grad_dott", "Did you mean 'grad_dot'"),
        ("no_such_module:Mine", "Cannot load"),
        ("json:Nothing", "Cannot load"),
        (":", "Cannot load"),
        ("json:loads", "not a class"),
    ],
)
def test_a_bad_name_is_explained(name, message, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    with pytest.raises(ExplainerError, match=message):
        resolve_explainer(name)
