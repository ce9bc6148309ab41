import csv
import io
import re
import shutil
import subprocess

import pytest
from markdown_it import MarkdownIt

from tdahub.results.layout import number, to_latex, to_markdown, to_text
from tdahub.results.standings import Standings
from tdahub.results.tables import overview_table, scores_table, to_csv
from tests.browser import HOSTILE
from tests.results.samples import WOBBLE, result, standings


@pytest.mark.parametrize(
    ("value", "text"),
    [(0.91251, "0.913"), (-1e-17, "0.000"), (2.1e-5, "0.000"), (12345.6, "12,346")],
)
def test_numbers_keep_what_matters_of_their_size(value, text):
    assert number(value) == text


def test_a_column_of_small_values_does_not_round_to_nothing():
    small = Standings([{"a": result([2.1e-5] * 2, (1e-5, 3e-5))}])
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


def test_a_table_says_which_rows_are_stored_and_that_a_bundle_is_shipped():
    held = result(WOBBLE, shipped=True, stored=True, hardware="one core", tdahub_version="0.0.1")
    found = Standings([{"new": result(WOBBLE, shipped=True), "old": held}])
    for table in (scores_table(found), overview_table([found, found])):
        notes = " ".join(table.notes)
        assert "All rows but new are stored results, of tdahub 0.0.1 on one core." in notes
        assert "shipped with tdahub" in notes.lower()


def test_a_table_of_refusals_alone_still_gives_the_reasons():
    table = scores_table(Standings([{}], {"a": "too big"}))
    assert all("refused: too big" in write(table) for write in (to_text, to_markdown, to_latex))


def test_the_overview_rounds_intervals_outwards_and_marks_diagnostics_and_refusals():
    alone = {"grad_dot": result([1, 1], (0.998, 1), label="top-k", ranked=False)}
    table = overview_table([standings(), Standings([alone])])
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
    assert table.header == ["explainer", "mean place", "digits", "mnist"]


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


def crowded(names, label="fixed LDS", **fields):
    """A table with every cost, five further metrics, a caveat and a refusal."""
    costs = {"setup_seconds": 1234, "seconds_per_query": 1e-5, "models_trained": 200}
    costs |= {"peak_bytes": 10**10, "peak_gpu_bytes": 10**10, "stored_bytes_per_row": 12288}
    results = {}
    for place, name in enumerate(names):
        more = {"noise_ceiling": 0.886} | {f"random_removal_{n}": -place for n in range(4)}
        results[name] = result(WOBBLE - place, more=more, label=label, **costs, **fields)
    results[names[0]].caveats = ["50 % of it is in doubt"]
    return Standings([results], {"trak": "it needs more memory than there is. " * 4}, names[-1:])


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not on PATH")
def test_latex_tables_compile_and_fit_a_page_five_and_a_half_inches_wide(tmp_path):
    short = ["ekfac tuned", "grad_dot", "input_similarity"]
    long = [
        "EK-FAC WITH WARM MEMBERS tuned",
        "my_own_method_with_a_much_too_long_name",
        HOSTILE[:9],
    ]
    columns = [crowded(short, label) for label in ("LDS", "fixed LDS", "LOO", "removal", "x", "y")]
    by_id = [crowded(long, bench_id=f"digits_multi_shortcut_detection_{n}") for n in range(4)]
    tall = [crowded([f"method {n}" for n in range(36)], label) for label in "ab"]
    tables = [overview_table(columns), overview_table(by_id), overview_table(tall)]
    tables += map(scores_table, [columns[0], by_id[0], standings(), Standings([{}], {"a": "b"})])
    start = r"\documentclass{article}\usepackage{booktabs}\textwidth=5.5in\textheight=9in"
    # A caption may have a line that TeX cannot break well, which is not the table's width.
    text = "\n".join([start, r"\begin{document}\sloppy", *map(to_latex, tables), r"\end{document}"])
    (tmp_path / "paper.tex").write_text(text)
    command = ["pdflatex", "-interaction=nonstopmode", "-draftmode", "paper.tex"]
    log = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    assert re.findall(r"Overfull.*|Float too large.*", log) == []


def test_latex_moves_a_column_of_one_value_to_the_caption_beside_the_marks():
    _, caption, *body = to_latex(scores_table(crowded(["a", "b"]))).splitlines()
    for said in (r"noise\_ceiling is 0.886.", r"\ddag{} a: 50 \% of it", "A trivial baseline"):
        assert said in caption
    assert "0.886" not in "".join(body)
    assert r"random\_removal\_3" in "".join(body)


def test_latex_escapes_every_special_character():
    text = to_latex(scores_table(standings("[a]_1 & 5% \\input{x} $#^~")))
    name = r"{[}a{]}\_1 \& 5\% \textbackslash{}input\{x\} \$\#\textasciicircum{}\textasciitilde{}"
    assert name in text.replace(r"\allowbreak{}", "").partition(r"\midrule")[2]
    assert "$-$0.002" in text
