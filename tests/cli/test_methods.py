import pytest

from tdahub.cli.evaluate import parse_methods
from tdahub.errors import TdahubError
from tdahub.explainers import EKFAC, GradDot


@pytest.mark.parametrize(
    ("text", "value"),
    [("1e-3", 0.001), ("5", 5), ("None", None), ("[fc_1, fc_2]", ["fc_1", "fc_2"]), ("a=b", "a=b")],
)
def test_values_are_read_as_in_a_card(text, value):
    methods = parse_methods(["ekfac"], [f"ekfac.damping={text}"])
    assert methods == {"ekfac": (EKFAC, {"damping": value})}


def test_settings_reach_labels_and_dotted_modules():
    name = "tdahub.explainers:GradDot"
    methods = parse_methods([name, "a=ekfac", "b=ekfac"], [f"{name}.layers=x", "b.damping=2"])
    expected = {name: (GradDot, {"layers": "x"}), "a": (EKFAC, {}), "b": (EKFAC, {"damping": 2})}
    assert methods == expected


@pytest.mark.parametrize(
    ("names", "settings", "message"),
    [
        ([], [], "Name an explainer with -e: random"),
        (["a="], [], "LABEL=NAME"),
        (["ekfak"], [], "Did you mean 'ekfac'"),
        (["ekfac", "ekfac"], [], "label each"),
        (["ekfac"], ["damping=1"], "NAME.KEY=VALUE"),
        (["ekfac"], ["ekfac.damping"], "NAME.KEY=VALUE"),
        (["ekfac"], ["ekfak.damping=1"], "no -e names 'ekfak'"),
        (["ekfac"], ["ekfac.dampng=1"], "Did you mean 'damping'"),
        (["ekfac"], ["ekfac.damping=1", "ekfac.damping=2"], "given twice"),
        (["ekfac"], ["ekfac.damping=[1"], "--set ekfac.damping is not valid YAML"),
    ],
)
def test_mistakes_are_named_before_anything_runs(names, settings, message):
    with pytest.raises(TdahubError, match=message):
        parse_methods(names, settings)
