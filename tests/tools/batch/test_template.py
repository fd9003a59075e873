import json

import pytest

from forerun.errors import ForerunError
from forerun.tools.batch.tables.template import Template

ROW = {"a": "{b} {{", "b": "x", "a.b": "dot", "a[0]": "index", "Price: €": "3", "Cafe\u0301  au lait": "4"}


def filled(text, row=ROW):
    return "".join(Template.parse(text).fill(row if isinstance(row, bytes) else json.dumps(row).encode()))


@pytest.mark.parametrize(
    ("text", "prompt"),
    [
        ("<{a}|{b}|{a}>", "<{b} {{|x|{b} {{>"),
        ('{{"b": "{b}"}} {{{b}}}', '{"b": "x"} {x}'),
        ("{a.b} {a[0]} {Price: €}", "dot index 3"),
        ("{ café au LAIT }", "4"),
    ],
)
def test_all_between_the_braces_is_a_name_and_a_cell_is_not_filled_in(text, prompt):
    assert filled(text) == prompt


@pytest.mark.parametrize("name", ["b.__class__", "b[0]", "b!r", "b:>9", "0"])
def test_a_name_is_no_expression(name):
    with pytest.raises(ForerunError, match=r"has no column .* but has 'a', 'b', 'a\.b'"):
        filled(f"{{{name}}}")


@pytest.mark.parametrize("text", ["", "plain", "{{b}}", "{b} {", "} {b}", "{} {b}", '{b} as {"a": 1}'])
def test_a_template_without_a_column_or_with_a_stray_brace_is_refused(text):
    with pytest.raises(ForerunError, match=r"write a column as \{NAME\}"):
        Template.parse(text)


def test_other_values_are_written_as_json_writes_them():
    row = '{"a": 12.50, "b": null, "c": true, "d": ["é", {"e": 1}], "f": 1e400}'.encode()
    assert filled("{a}|{b}|{c}|{d}|{f}", row) == '12.50||true|["é", {"e": 1}]|1e400'


def test_the_very_name_goes_before_one_in_another_case():
    row = {"ab": "1", "AB": "2"}
    assert filled("{AB}{ab}", row) == "21"
    with pytest.raises(ForerunError, match="several columns called 'Ab'"):
        filled("{Ab}", row)
