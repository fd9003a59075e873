import csv
import json
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from forerun.errors import ForerunError
from forerun.tools.batch.source import Source
from forerun.tools.batch.tables.template import Template

CLEAN = 'id,text,price\n007,"Café, ""bon""",12.50\n8,"two\nlines",\n9, text ,1e3\n'
ROWS = [
    {"id": "007", "text": 'Café, "bon"', "price": "12.50"},
    {"id": "8", "text": "two\nlines", "price": ""},
    {"id": "9", "text": " text ", "price": "1e3"},
]
SEMICOLONS = 'id;text;price\n007;"Café, ""bon""";12.50\n8;"two\nlines";\n9; text ;1e3\n'


def lines(folder, data, template="{text}", name="in.csv", **more):
    (folder / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return list(Source(folder / name, Template.parse(template)).lines(**more))


def rows(*given, **more):
    return [json.loads(line.data) for line in lines(*given, **more)]


SAME = {
    "a BOM and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "semicolons": SEMICOLONS,
    "tabs": SEMICOLONS.replace(";", "\t"),
    "bars": SEMICOLONS.replace(";", "|"),
    "a sep line": "\ufeffsep=^\r\n" + SEMICOLONS.replace(";", "^"),
    "a title": "Reviews; all of them\n" + CLEAN,
    "a padded title": 'Reviews, 2024;;\n"Exported\nby";Ann;\n;;\n' + SEMICOLONS,
    "a wide title": "a,b,c,d\n\n" + CLEAN,
    "empty rows": "\n" + CLEAN.replace("\n8", "\n\n,,\n \n8") + ",,\n,\n",
    "empty columns": ',id,text,price,,\n,007,"Café, ""bon""",12.50,,\n,8,"two\nlines",,,\n,9, text ,1e3\n',
    "spaces in the header": CLEAN.replace("id,text,price", "id , text ,price "),
    "joined files with quoted names": CLEAN.replace("\n8", '\n\ufeff"id","text","price"\n8'),
    "joined files": CLEAN.replace("\n8", "\n\ufeffid,text,price\n8"),
}


@pytest.mark.parametrize("form", SAME)
def test_a_file_saved_otherwise_has_the_same_rows_and_digests(tmp_path, form):
    clean, notes = [line.digest for line in lines(tmp_path, CLEAN)], []
    assert rows(tmp_path, SAME[form], name="IN.TSV", warn=notes.append) == ROWS
    assert [line.digest for line in lines(tmp_path, SAME[form])] == clean
    assert ["are left out" in note for note in notes] == [True] * ("title" in form)


def saved(name):
    """One sheet, as LibreOffice Calc 7.4 saved it in each form. workbook.csv is its .xlsx."""
    return (Path(__file__).with_name("saved") / name).read_bytes()


@pytest.mark.parametrize("name", ["commas.csv", "semicolons_quoted.csv", "tabs.tsv"])
def test_each_form_that_a_spreadsheet_saves_has_its_cells(tmp_path, name):
    assert rows(tmp_path, saved(name), "{Review text}") == [
        {"id": "007", "Review text": 'Café, "bon"', "price": "12.5", "note": ""},
        {"id": "8", "Review text": "two\nlines", "price": "3", "note": "=1"},
        {"id": "9", "Review text": '"Yes"; 5 €', "price": "", "note": ""},
    ]


def test_a_row_has_the_number_of_its_first_line(tmp_path):
    assert [line.number for line in lines(tmp_path, SAME["a padded title"])] == [6, 7, 9]


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        ('text\na, b; c\n"d, ""e"""\ntext\n', [{"text": "a, b; c"}, {"text": 'd, "e"'}, {"text": "text"}]),
        ("Title\n\nText\na\n", [{"Text": "a"}]),
        ('"id", "text"\n1, "a, b"\n', [{"id": "1", "text": "a, b"}]),
        ("text;price, net\na;12,5\n", [{"text": "a", "price, net": "12,5"}]),
        (",text\n0,a\n1,text\n", [{"column 1": "0", "text": "a"}, {"column 1": "1", "text": "text"}]),
        ("text,n,n,\na,1,2,3\n", [{"text": "a", "n": "1", "n (column 3)": "2", "column 4": "3"}]),
        ("text,,column 2\na,b,c\n", [{"text": "a", "column 2_": "b", "column 2": "c"}]),
        (
            'id,text\n1,"a|text|b"\n2,5" nails\n',
            [{"id": "1", "text": "a|text|b"}, {"id": "2", "text": '5" nails'}],
        ),
        (f"id,text\n1,{'a' * 200_000}\n", [{"id": "1", "text": "a" * 200_000}]),
    ],
    ids=range(9),
)
def test_no_cell_is_lost_or_split(tmp_path, data, expected):
    assert rows(tmp_path, data) == expected


REFUSED = {
    "Line 1 of .* is not UTF-8 text": saved("utf_16.tsv"),
    "Line 1 of .* UTF-16": "text\na\n".encode("utf-16-le"),
    "Line 4 of .*byte 0xe9.* Windows-1252": saved("windows_1252.csv"),
    "Line 1 of .* a workbook": saved("workbook.csv"),
    "is empty": "\n \n",
    "no rows below its header": "id,text\n,\n",
    "Line 3 of .* has no column 'text', but has 'id', 'body';": "Title;\n;\nid;body\n1;a, b, c\n",
    "Line 1 of .* has no column 'text', but has 'body';": "body\na, b\nc\nd\n",
    "Line 3 of .* lies in a table with the columns 'kind', 'body'": "kind,body\nimage,a\ntext,b\nimage,c\n",
    "Line 1 or line 2 of .* could be the header": "Text,,\nid,text,price\n1,a,2\n",
    "Line 1 or line 3 of .* could be the header": "Text\n\nid;text\n1;a\n",
    "several columns called 'text'": "text,text\na,b\n",
    "Line 3 of .* has 3 cells, and the header has 2": "id,text\n1,a\n2,b, c\n",
    "Line 2 of .* has 4 cells": "id,text,note\n1,a, b,\n",
    "Line 3 of .* has 1 cell,": "id,text\n1,two\nlines\n",
    "Line 3 of .* a header in another order": "id,text\n1,a\ntext,id\nb,2\n",
    "line 2 of .* quote that is not closed": 'id,text\n1,"open\n2,b\n',
    "line 3 of .* quote that is not closed": 'id,text\n1,a\n2,"open\n3,"b"\n',
    "line 2 of .* write each quote": 'id,text\n1,"a \\"b\\" c"\n',
    "line 2 of .* has a quote": 'id\ttext\n1\t"open\n2\tb\n3\tnails of 5"\n',
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_file_that_might_be_misread_is_refused_with_the_cause(tmp_path, cause):
    with pytest.raises(ForerunError, match=cause):
        lines(tmp_path, REFUSED[cause])


@pytest.mark.parametrize("cell", ["a" * 99, '"' + "a\n" * 99])
def test_a_row_past_the_limit_is_not_read_to_its_end(tmp_path, monkeypatch, cell):
    monkeypatch.setattr("forerun.tools.batch.tables.delimited.MAX_BODY_BYTES", 50)
    with pytest.raises(ForerunError, match=r"line 3 of .* more than 50 characters"):
        lines(tmp_path, f"id,text\n1,a\n2,{cell}\n")


def test_memory_does_not_grow_with_the_file(tmp_path):
    (tmp_path / "in.csv").write_text("id,prompt\n" + f"1,{'a' * 2000}\n" * 2000)
    tracemalloc.start()
    try:
        assert sum(1 for _ in Source(tmp_path / "in.csv").lines()) == 2000
        assert tracemalloc.get_traced_memory()[1] < 2_000_000
    finally:
        tracemalloc.stop()


CELLS = st.lists(st.sampled_from([*',;\t|"\n é\\', "a", "text"]), max_size=5).map("".join)


@settings(derandomize=True, deadline=None, database=None, max_examples=150)
@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=4), st.sampled_from(",;|"), st.booleans())
def test_what_a_csv_writer_saved_comes_back_cell_for_cell(tmp_path_factory, table, delimiter, quote_all):
    path = tmp_path_factory.getbasetemp() / "written.csv"
    expected = [{"n": str(number), "text": a, "note": b} for number, (a, b) in enumerate(table)]
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, expected[0], delimiter=delimiter, quoting=int(quote_all))
        writer.writeheader()
        writer.writerows(expected)
    assert [json.loads(line.data) for line in Source(path, Template.parse("{text}")).lines()] == expected
