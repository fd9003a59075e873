import json

import pytest

from forerun.protocols.json_text import json_text


def value(array):
    return {
        "a": [1, {"b": array([]), "é": array([None, {"c": array("x\ud800")}])}],
        "d": {},
        "e": array([[]]),
    }


def test_iterators_are_written_as_arrays():
    assert "".join(json_text(value(iter))) == json.dumps(value(list), separators=(",", ":"))


def test_an_iterator_is_read_only_as_its_text_is():
    numbers = iter(range(1000))
    parts = json_text({"a": [{"b": numbers}]})
    while next(parts) != "5":
        pass
    assert next(numbers) == 6


def test_what_is_not_json_is_refused():
    with pytest.raises(TypeError, match="bytes"):
        list(json_text({"a": iter([b""])}))
