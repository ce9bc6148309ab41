import pytest
import typer
from typer.testing import CliRunner

from tdahub.cli.checks import lint
from tdahub.errors import ConfigError
from tdahub.lint import find_untested

IMPORT = "from tdahub.metrics import register_metric\n"
CLASS = "class HitAt5:\n    name = 'hit_at_5'\n"
METRIC = f"{IMPORT}@register_metric('task')\n{CLASS}"
HELPERS = "from tdahub.testing import run_metrics\n"


@pytest.fixture
def faults(tmp_path):
    def run(source=METRIC, *tests, module="tdahub.testing"):
        for folder in ("src", "tests"):
            (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / "src/mine.py").write_bytes(source.encode())
        for number, test in enumerate(tests):
            (tmp_path / f"tests/test_{number}.py").write_text(test)
        return find_untested(tmp_path / "src", tmp_path / "tests", module)[1]

    return run


@pytest.mark.parametrize(
    "source",
    [
        METRIC,
        "\ufeff" + METRIC.replace("\n", "\r\n"),
        f"{IMPORT}@register_metric\n{CLASS}",
        f"from tdahub.metrics import register_metric as add\n@add()\n{CLASS}",
        f"import tdahub.metrics\n@other\n@tdahub.metrics.register_metric('a', 'b')\n{CLASS}",
        f"from tdahub import metrics as m\n@m.register_metric()\n{CLASS}",
        f"from tdahub.metrics import *\n@register_metric()\n{CLASS}",
        f"from .registry import register_metric\n@register_metric()\n{CLASS}",
        f"{IMPORT}{CLASS}register_metric(TaskType.MRR)(HitAt5)",
        f"{IMPORT}{CLASS}register_metric(HitAt5)",
        f"{IMPORT}NAME = 'hit_at_5'\n@register_metric()\nclass HitAt5:\n    name: str = NAME",
    ],
)
def test_every_form_of_registration_is_found_once(faults, source):
    (fault,) = faults(source)
    assert "HitAt5 (hit_at_5) is named by no test" in fault


def test_an_unregistered_class_needs_no_test(faults):
    assert faults(f"{IMPORT}# @register_metric()\n{CLASS}") == []


def test_an_imported_class_is_found_and_a_variable_is_no_class(faults):
    (fault,) = faults(f"{IMPORT}from a import B\nregister_metric()(B)\nregister_metric()(loaded)")
    assert ": B is named by no test" in fault


@pytest.mark.parametrize(
    "statement",
    [
        HELPERS,
        "from tdahub.testing import (\n  assert_agreeing_repeats_change_nothing as same,\n)",
        "from tdahub.testing import *",
        "from tdahub.testing.metrics import run_metrics",
        "from tdahub import testing as t",
        "import os, tdahub.testing",
        "import tdahub.testing as t",
        "import tdahub as t\nt.testing.run_metrics()",
        "def test():\n    from tdahub import testing",
        "import pytest\nt = pytest.importorskip('tdahub.testing')",
    ],
)
def test_every_form_of_importing_the_helpers_counts(faults, statement):
    assert faults(METRIC, f"{statement}\nHitAt5()") == []


@pytest.mark.parametrize(
    "statement",
    [
        "",
        f"# {HELPERS}",
        "text = 'import tdahub.testing'",
        "import tdahub.testing_more",
        "from tdahub.testing import local_hub",
        "import tdahub\ntdahub.testing.local_hub()",
    ],
)
def test_a_file_without_the_helpers_does_not_count(faults, statement):
    assert len(faults(METRIC, f"{statement}\nHitAt5()", HELPERS)) == 1


@pytest.mark.parametrize(
    ("use", "named"),
    [
        ("from mine import HitAt5 as H", True),
        ("mine.HitAt5()", True),
        ("run_metrics(['hit_at_5'])", True),
        ("HitAt50()", False),
        ("run_metrics(['hit_at_50', 'my_hit_at_5'])", False),
        ("# HitAt5", False),
        ("def test():\n    'Some day: HitAt5.'", False),
    ],
)
def test_only_a_whole_word_in_code_names_a_metric(faults, use, named):
    assert len(faults(METRIC, HELPERS + use)) == (0 if named else 1)


@pytest.mark.parametrize(
    ("statement", "module", "expected"),
    [
        ("from acme.checks import run", "acme.checks", 0),
        ("from .checks import run", "tests.checks", 0),
        ("from . import checks", "checks", 0),
        (HELPERS, "acme.checks", 1),
    ],
)
def test_the_helper_module_is_configurable(faults, statement, module, expected):
    assert len(faults(METRIC, f"{statement}\nHitAt5()", module=module)) == expected


@pytest.mark.parametrize(
    "layout", ["{}\n@register_metric()\nclass A: ...", "@register_metric()  {}\nclass A: ..."]
)
def test_a_suppression_needs_a_reason(faults, layout):
    assert faults(IMPORT + layout.format("# tdahub-lint: ignore -- needs a GPU")) == []
    for bare in ("# tdahub-lint: ignore", "# tdahub-lint: ignore --  # noqa"):
        assert "give a reason" in faults(IMPORT + layout.format(bare))[0]


def test_a_suppression_covers_one_metric(faults):
    first = "@register_metric()\nclass A: ...  # tdahub-lint: ignore -- slow\n"
    (fault,) = faults(f"{IMPORT}{first}@register_metric()\n{CLASS}")
    assert "HitAt5" in fault


def test_unreadable_input_is_an_error_not_a_pass(faults, tmp_path):
    with pytest.raises(ConfigError, match=r"mine.py.*line 1"):
        faults("class (")
    with pytest.raises(ConfigError, match="does not exist"):
        find_untested(tmp_path / "src", tmp_path / "typo", "tdahub.testing")
    with pytest.raises(ConfigError, match="no Python file"):
        find_untested(tmp_path / "tests", tmp_path / "src", "tdahub.testing")


def test_the_command_fails_until_the_metric_is_tested(faults, tmp_path):
    app = typer.Typer()
    app.command()(lint)
    arguments = [str(tmp_path / "src"), "--tests", str(tmp_path / "tests")]
    faults()
    result = CliRunner().invoke(app, arguments)
    assert result.exit_code == 1
    assert result.stdout.startswith(f"{tmp_path}/src/mine.py:3: HitAt5")
    faults(METRIC, HELPERS + "HitAt5()")
    assert CliRunner().invoke(app, arguments).exit_code == 0
