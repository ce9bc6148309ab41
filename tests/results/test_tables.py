import csv
import io
import re

import pytest
from markdown_it import MarkdownIt

from tdahub.results.layout import number, to_latex, to_markdown, to_text
from tdahub.results.standings import Standings
from tdahub.results.tables import overview_table, scores_table, to_csv
from tests.browser import HOSTILE
from tests.results.samples import result, standings


@pytest.mark.parametrize(
    ("value", "text"),
    [(0.91251, "0.913"), (-1e-17, "0.000"), (2.1e-5, "0.000"), (12345.6, "12,346")],
)
def test_numbers_keep_what_matters_of_their_size(value, text):
    assert number(value) == text


def test_a_column_of_small_values_does_not_round_to_nothing():
    small = Standings([[{"a": result([2.1e-5] * 2, (1e-5, 3e-5))}]])
    assert "2.10e-05 [1.00e-05, 3.00e-05]" in to_text(scores_table(small))
    assert "[1.00e-05, 3.00e-05]" in to_text(overview_table([small]))


def test_a_table_gives_scores_ranks_gaps_refusals_and_the_limit_of_its_intervals():
    text = to_text(scores_table(standings()))
    assert re.search(r"grad_dot +0.912 \[0.865, 0.945\] +1 +2.5\n", text)
    assert re.search(r"tracin +0.900 \[0.850, 0.930\] +1 +-0.012 \[-0.04\d, 0.02\d\] +12,346", text)
    assert re.search(r"ekfac +refused: no layer in tracin\n", text)
    assert "random †" in text
    assert "this one trained model" in text
    assert "local build" in text
    assert "published commit 123456789012," in to_text(
        scores_table(standings(commit="1234567890" * 4))
    )


def test_a_table_of_refusals_alone_still_gives_the_reasons():
    table = scores_table(Standings([[{}]], {"a": "too big"}))
    assert all("refused: too big" in write(table) for write in (to_text, to_markdown, to_latex))


def test_the_overview_rounds_intervals_outwards_and_marks_diagnostics_and_refusals():
    alone = {"grad_dot": result([1, 1], (0.998, 1), label="top-k", ranked=False)}
    table = overview_table([standings(), Standings([[alone]])])
    text = to_text(table)
    assert re.search(r"explainer +class +top-k\*\n", text)
    assert re.search(r"grad_dot +0.912 #1 +1.000\n +\[.86,.95\] +\[.99,1\]\n", text)
    assert re.search(r"random † +-0.002 #3\n +\[-.03,.02\]\n", text)
    assert re.search(r"ekfac +n/a \(1\)\n", text)
    assert "(1) ekfac refused: no layer in tracin" in text
    assert "* A diagnostic, never ranked." in text
    assert (
        "Built locally, with fingerprints: digits (abababab, 200 test queries)" in table.notes[-1]
    )


def test_benchmarks_of_one_task_are_told_apart_by_id():
    table = overview_table([standings(), standings(bench_id="mnist")])
    assert table.header == ["explainer", "digits", "mnist"]


def test_columns_past_the_width_continue_below_and_none_is_lost():
    text = to_text(overview_table([standings(label=f"task{n}") for n in range(20)]), width=60)
    assert max(map(len, text.splitlines())) <= 60
    assert text.count("0.912 #1") == 20


def test_names_cannot_steer_a_terminal():
    text = to_text(scores_table(standings("a\x1b[2J\rb\u202e")), width=200)
    assert r"a\x1b[2J b\u202e" in text
    assert all(line.isprintable() for line in text.split("\n"))


@pytest.mark.parametrize(
    "name", ["=1+1", "+1", "-1+1", "@SUM(A1)", " =1", "\t=1", "\r=1", "a;=1+1", "a\n=1", '",=1']
)
def test_no_csv_cell_is_a_formula_whichever_separator_is_assumed(name):
    text = to_csv([standings(name, bench_id=name)])
    for delimiter in ",;":
        for row in csv.reader(io.StringIO(text), delimiter=delimiter):
            for cell in row:
                assert re.fullmatch(r"-[\d.]+", cell) or not re.match(r"\s*[-=+@]", cell)


def test_csv_keeps_numbers_whole_and_negative_ones_numeric():
    first, _, random, refused = csv.DictReader(io.StringIO(to_csv([standings()])))
    assert (first["score"], first["score_low"], first["rank"]) == ("0.91234", "0.8649", "1")
    assert (random["score"], random["gap_to_first_high"][:8]) == ("-0.002", "-0.91434")
    assert (refused["score"], refused["refusal"]) == ("", "no layer in tracin")


@pytest.mark.parametrize("name", [HOSTILE, "a|b", "_a_ *b* `c` [d](e) ~~f~~ a\\|b", "grad_cos"])
def test_markdown_shows_names_as_they_were_typed(name):
    parser = MarkdownIt().enable(["table", "strikethrough"])
    tokens = parser.parse(to_markdown(scores_table(standings(name))))
    cells = [token.children for token in tokens if token.type == "inline"]
    plain = [cell[0].content for cell in cells if len(cell) == 1 and cell[0].type == "text"]
    assert plain.count(name) == 2
    assert f"refused: no layer in {name}" in plain


def test_latex_escapes_every_special_character():
    text = to_latex(scores_table(standings("[a]_1 & 5% \\input{x} $#^~")))
    name = r"{[}a{]}\_1 \& 5\% \textbackslash{}input\{x\} \$\#\textasciicircum{}\textasciitilde{}"
    assert f"\n{name} & \\textbf{{0.900}}" in text
    assert "$-$0.002" in text
