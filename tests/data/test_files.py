import csv
import gzip
import io
import json

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

from tdahub.config.dataset import DatasetSpec
from tdahub.data import files
from tdahub.data.delimited import read_delimited
from tdahub.data.roles import is_usual_name
from tdahub.errors import DataError

CLEAN = """\
size,town,price,wet,label
1.5,Köln,1200.25,true,cat
-2.5,Bonn,300,false,dog
5.1,Köln,45000,false,cat
4,Bad Ems,7,true,dog
"""
HEADER, *BODY = CLEAN.splitlines(keepends=True)
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
SAVED = {
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "decimal commas": GERMAN,
    "dots between thousands": GERMAN.replace("1200", "1.200").replace("45000", "45.000"),
    "spaces between thousands": GERMAN.replace("45000", "45\u00a0000"),
    "commas between thousands": CLEAN.replace("45000", '"45,000"'),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "Windows-1252": CLEAN.encode("cp1252"),
    "UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "empty rows": "\n" + CLEAN.replace("\n", "\n\n,,,,\n  \n"),
    "stray spaces": CLEAN.replace(",", " , ").replace("\n", " \n"),
    "title": "Pets, by town\n\n" + CLEAN,
    "padded title": "Pets,,,,\nExported,2024-01-02,,,\n,,,,\n" + CLEAN,
    "title and decimal commas": "Tiere, 2024\n" + GERMAN,
    "separator hint": "sep=;\n" + GERMAN,
    "header case": HEADER.upper() + "".join(BODY),
    "trailing separators": CLEAN.replace("\n", ",,\n"),
    "header again": HEADER + BODY[0] + HEADER + "".join(BODY[1:]),
    "spreadsheet's truths": CLEAN.replace("true", "TRUE").replace("false", "FALSE"),
    "decomposed accents": CLEAN.replace("ö", "o\u0308"),
    "UTF-16 of the other order": b"\xfe\xff" + CLEAN.encode("utf-16-be"),
    "index": "," + HEADER + "".join(f"{k},{line}" for k, line in enumerate(BODY)),
}


def delimited(text, **keys):
    lines, spec = io.StringIO(text, None).readlines(), DatasetSpec(source="./rows.csv", **keys)
    return read_delimited(lines, spec, is_usual_name, spaces=False)


@pytest.mark.parametrize("way", SAVED)
def test_a_table_is_the_same_however_it_is_saved(save, tables, way):
    (clean,), (other,) = tables(train=save(CLEAN)), tables(train=save(SAVED[way], "OTHER.CSV"))
    assert (clean.row_shape, clean.labels.tolist()) == ([6], [0, 1, 0, 1])
    assert other.content_hash() == clean.content_hash()


def test_other_formats_give_the_rows_of_the_csv(save, tables, tmp_path):
    rows = pa.table(
        {
            "size": pa.array([1.5, -2.5, 5.1, 4], pa.float32()),
            "town": pa.array(["Köln", "Bonn", "Köln", "Bad Ems"]).dictionary_encode(),
            "price": [1200.25, 300, 45000, 7],
            "wet": [True, False, False, True],
            "label": ["cat", "dog"] * 2,
        }
    )
    pq.write_table(rows, tmp_path / "rows.parquet")
    records = [row | {"size": round(row["size"], 1)} for row in rows.to_pylist()]
    lines = save("\r\n\r\n".join(map(json.dumps, records)).encode("utf-8-sig"), "rows.jsonl")
    book = openpyxl.Workbook()
    for row in (["Pets"], [], rows.column_names, *(list(record.values()) for record in records)):
        book.active.append(row)
    book.save(tmp_path / "rows.xlsx")
    sources = (
        save(CLEAN),
        lines,
        save(json.dumps(records, indent=1), "rows.json"),
        save(gzip.compress(CLEAN.encode()), "rows.csv.gz"),
        save(SAVED["tabs"], "rows.txt"),
        save(CLEAN.replace("Bad Ems", '"Bad Ems"').replace(",", "  "), "rows.data"),
        tmp_path / "rows.parquet",
        tmp_path / "rows.xlsx",
    )
    assert len({tables(train=source)[0].content_hash() for source in sources}) == 1


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace(",300,", ",,"), "no value for 'price' in row 3"),
        ("Title\n\n" + CLEAN.replace(",300,", ",n/a,"), "no value for 'price' in row 5"),
        (CLEAN.replace("Bonn", "NA"), "no value for 'town' in row 3"),
        (CLEAN.replace("false,dog", "false,"), "no value for 'label' in row 3"),
        (CLEAN.replace("Bonn", '"B\nonn"').replace(",7,", ",,"), "in row 5"),
        (CLEAN.replace(",300,", ",3OO,"), "'3OO' for 'price' in row 3 is not a number"),
        (CLEAN.replace(",300,", ",inf,"), "'price' in row 3"),
        (CLEAN.replace(",300,", ",1e99,"), "too large for float32 for 'price' in row 3"),
        ("x,label\n5%,a\n7%,b\n", "'5%' for 'x' in row 2 is not a number"),
        ("x,label\n5.5 cm,a\n7.5 cm,b\n", "'5.5 cm' for 'x' in row 2 is not a number"),
        (CLEAN.replace(",300,", ","), "row 3 has 4 cells and row 1 has 5"),
        (CLEAN.replace("Bonn", "Bonn, Rhein"), "row 3 has 6 cells"),
        (CLEAN.replace("price", "size"), "Columns 1 and 3 .* both called 'size'"),
        (CLEAN.replace("Bonn", '"Bonn'), "up to line 5: .* quotation marks"),
        (CLEAN.replace("false,dog", "false,Dog"), "both 'Dog', in row 3, and 'dog', in row 5"),
        (CLEAN.replace("Bonn", "Köln."), "both 'Köln', in row 2, and 'Köln.', in row 3"),
        (GERMAN.replace("-2,5", "-2.5"), "mixes decimal points and commas: '-2.5' .* row 3"),
        ('x,label\n"1,234",a\n5,b\n', "'1,234' .* row 2 may be for decimals or for thousands"),
        ("x;label\n1.234;a\n5;b\n", "'1.234' .* row 2 may be for decimals or for thousands"),
        ("5.1,3.5,cat\n4.9,3.0,dog\n", "give `header: true`"),
        ("4,a,b,a\n5,a,b,a\n6,c,b,a\n", "give `header: true`"),
        (CLEAN.encode("utf-16-le"), "not UTF-8 .* `encoding`"),
        ("text,label\nочень плохо,0\nвсё хорошо,1\n".encode("cp1251"), "`encoding`"),
        (HEADER, "has no rows"),
        ("", "is empty"),
    ],
)
def test_a_faulty_table_names_its_cause_and_row(save, tables, content, message):
    with pytest.raises(DataError, match=message):
        tables(train=save(content))


def test_arrays_give_the_rows_of_a_file_without_a_header(tables, tmp_path):
    x, y = np.random.default_rng(0).normal(size=(6, 2)), np.arange(6) % 2
    np.savetxt(tmp_path / "a.txt", np.c_[x, y], "%.17g")
    np.save(tmp_path / "a.npy", np.c_[x, y])
    np.savez(tmp_path / "a.npz", X=x, label=y[:, None])
    np.savez(tmp_path / "images.npz", X=x.reshape(6, 1, 2), label=y)
    last = {"label": "column_3"}
    for name, spec in {"a.txt": last | {"header": False}, "a.npy": last, "a.npz": {}}.items():
        (table,) = tables(train={"source": str(tmp_path / name), **spec})
        np.testing.assert_allclose(table.inputs, (x - x.mean(0)) / x.std(0), rtol=1e-6)
        assert table.labels.tolist() == y.tolist()
    np.testing.assert_allclose(tables(train=tmp_path / "images.npz")[0].inputs, x[:, None], 1e-6)
    np.savez(tmp_path / "a.npz", train=x, test=x[:2])
    with pytest.raises(DataError, match="as many rows each"):
        tables(train=tmp_path / "a.npz")


@pytest.mark.parametrize(
    "content",
    [
        "ham\tSee you at noon\nspam\tWin now\nham\tOn my way\n",
        "1.5,2.5,7,cat\n4,3,2,dog\n5,1,3,dog\n",
        "?,y\n4,n\n5,y\n",
        "0,1,2\n4,3,0\n5,1,1\n",
        "A first sentence.\nA second one.\nAnd a third.\n",
    ],
)
def test_a_first_row_that_may_be_data_needs_the_key_header(content):
    with pytest.raises(DataError, match="`header: false`"):
        delimited(content)
    assert [len(delimited(content, header=header)) for header in (True, False)] == [2, 3]


def test_a_header_shows_by_a_word_above_numbers_or_by_a_name_in_the_card(save, tables):
    assert delimited("age,smoker\n40,smoker\n50,never\n").names == ["age", "smoker"]
    source = save("cap,edible\nflat,yes\nbell,no\n")
    assert len(tables(train={"source": source, "label": "Edible"})[0]) == 2


def test_the_keys_encoding_and_separator_settle_what_is_unclear(save, tables):
    lines = ["Привет, мир", '"Да" и нет, сказал он']
    source = save("\n".join(lines).encode("cp1251"), "lines.txt")
    spec = {"source": source, "header": False, "encoding": "windows-1251"}
    with pytest.raises(DataError, match="`separator: none`"):
        tables("generation", train=spec)
    first, second = tables("generation", train=spec | {"separator": "none"}, eval=source)
    assert first.texts[:, 1].tolist() == second.texts[:, 1].tolist() == lines
    assert delimited("a;b,c\n1;2,3\n", separator=",", header=True).names == ["a;b", "c"]


def test_too_wide_a_table_is_refused_by_its_header(save, tables):
    with pytest.raises(DataError, match="101,000 columns, over the limit of 100,000"):
        tables(train=save("x," * 101_000 + 'label\n"never read'))


@pytest.mark.parametrize(("mark", "value"), [(",", 1.234), (".", 1234)])
def test_decimal_settles_a_doubtful_comma(save, tables, mark, value):
    source = save('x,label\n"1,234",a\n5,b\n')
    (table,) = tables(train={"source": source, "decimal": mark, "standardize": False})
    assert table.inputs[:, 0].tolist() == pytest.approx([value, 5])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"x": 1, "label": 0}\n\n{"label": 1}', "no value for 'x' in row 3"),
        ('{"x": 1, "label": 0}\n{"x": 1,}', "line 2 .* as JSON"),
        ('[{"x": 1, "label": 0}, [1, 0]]', "Row 2 .* must be like"),
        ('{"x": "\\ud800", "label": 0}', "line 1 .* as JSON"),
        ('{"x": [1], "label": 0}\n{"x": [1, 2], "label": 1}', "differ in length, as in row 2"),
        pytest.param("[" * 100_000, "as JSON", id="nested"),
    ],
)
def test_faulty_json_lines_name_their_line(save, tables, content, message):
    with pytest.raises(DataError, match=message):
        tables(train=save(content, "rows.jsonl"))


def test_what_cannot_be_read_says_why(save, tables, tmp_path, monkeypatch):
    np.save(tmp_path / "objects.npy", np.array([{}]))
    np.savez_compressed(tmp_path / "packed.npz", np.zeros(100))
    monkeypatch.setattr(files, "MAX_BYTES", 60)
    for source, message in (
        (tmp_path / "absent.csv", "no file or folder"),
        (save("", "rows.sav"), "Save it as one of .csv"),
        (save("junk", "rows.xlsx"), "as .xlsx"),
        (save("junk", "rows.csv.gz"), "Not a gzipped file"),
        (tmp_path / "objects.npy", "allow_pickle"),
        (tmp_path / "packed.npz", "more than the limit"),
        (save(gzip.compress(b"a" * 100), "packed.csv.gz"), "more than the limit"),
        (save("junk", "rows.parquet"), "as .parquet"),
        (save(CLEAN), "more than the limit"),
        ("local:train", "cannot be read again"),
    ):
        with pytest.raises(DataError, match=message):
            tables(train=source)


def test_quotation_marks_are_text_in_a_tsv_that_has_no_quoting(save, tables):
    source = save('text\tlabel\n"so, so" at best\t0\n" great, really\t1\n', "rows.tsv")
    assert tables("text", train=source)[0].texts[:, 0].tolist() == [
        '"so, so" at best',
        '" great, really',
    ]


_CELL = st.text("ab1 ,;|\t\"'\n#", max_size=8).map(lambda text: f"x{text}y")


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(st.lists(st.tuples(_CELL, _CELL), min_size=1, max_size=6), st.sampled_from(",;\t|"))
@example([("xy", "x;\n;y")], ",")
@example([("xy", "x;\n;\n;\n;y")], ",")
def test_what_pythons_csv_writes_is_read_back(rows, separator):
    csv.writer(file := io.StringIO(), delimiter=separator).writerows([("text", "label"), *rows])
    # With tabs, a cell that holds both looks like several rows, and is read as those.
    assume(separator != "\t" or not any({"\t", "\n"} <= set(cell) for row in rows for cell in row))
    table = delimited(file.getvalue()).table
    assert list(zip(*table.to_pydict().values(), strict=True)) == rows


def test_stray_quotation_marks_do_not_join_the_rows_of_a_tsv():
    texts = ['"so it began', "plain", 'and ended"', "last"]
    stray = delimited("text\tlabel\n" + "".join(f"{text}\t0\n" for text in texts))
    assert stray.table["text"].to_pylist() == texts
    quoted = delimited('text\tlabel\n"two\nlines"\t0\n"a ""b"""\t1\n')
    assert quoted.table["text"].to_pylist() == ["two\nlines", 'a "b"']


def test_numpys_own_text_and_one_hot_labels_are_read(tmp_path, tables):
    x, y = np.arange(12).reshape(6, 2) / 4, np.array([0, 1, 2, 2, 1, 0])
    np.savetxt(tmp_path / "rows.txt", np.c_[x, y], header="a b y")
    np.savez(tmp_path / "rows.npz", x=x, y=np.eye(3)[y])
    for name in ("rows.txt", "rows.npz"):
        (table,) = tables(
            train={"source": str(tmp_path / name), "label": "y", "standardize": False}
        )
        assert (table.inputs.tolist(), table.labels.tolist()) == (x.tolist(), y.tolist())


def test_json_by_columns_is_refused_with_the_way_to_save_rows(save, tables):
    with pytest.raises(DataError, match='orient="records"'):
        tables(train=save('{"a": {"0": 1, "1": 2}, "label": {"0": 0, "1": 1}}', "rows.json"))
