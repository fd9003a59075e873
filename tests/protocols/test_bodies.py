"""The limits of a request's JSON are exact, and hold before anything is built."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from forerun.errors import ForerunError
from forerun.protocols import bodies
from forerun.protocols.bodies import MAX_DEPTH, MAX_NODES, parse_json

PUNCTUATION = st.text('[]{}:,"\\é', max_size=8)
VALUES = st.recursive(
    PUNCTUATION | st.integers() | st.floats(allow_nan=False, allow_infinity=False),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(PUNCTUATION, inner, max_size=4),
    max_leaves=12,
)


def measure(value):
    """Its depth, and its count of arrays, objects and members."""
    if not isinstance(value, dict | list):
        return 0, 0
    inner = [measure(each) for each in (value.values() if isinstance(value, dict) else value)]
    members = len(value) if isinstance(value, dict) else 0
    return 1 + max((depth for depth, _ in inner), default=0), 1 + members + sum(nodes for _, nodes in inner)


@given(VALUES, st.booleans())
@settings(max_examples=150, derandomize=True, deadline=None)
def test_punctuation_in_strings_counts_toward_no_limit(value, escaped):
    for _ in range(MAX_DEPTH - measure(value)[0]):
        value = [value]
    data = json.dumps(value, ensure_ascii=escaped).encode()
    with pytest.raises(ForerunError, match="nested"):
        parse_json(b"[%s]" % data)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bodies, "MAX_NODES", measure(value)[1])
        assert parse_json(data) == value
        patch.setattr(bodies, "MAX_NODES", measure(value)[1] - 1)
        with pytest.raises(ForerunError, match="arrays, objects and members"):
            parse_json(data)


@pytest.mark.parametrize("item", [b"[]", b"{}", b'{"a":0}', b"[[[]]]"])
def test_too_many_nodes_are_refused_unparsed(item, monkeypatch):
    monkeypatch.setattr(json, "loads", None)
    with pytest.raises(ForerunError, match="1,048,576"):
        parse_json(b"[%s]" % b",".join([item] * MAX_NODES))


def test_token_ids_and_a_text_of_brackets_have_no_limit_but_their_bytes():
    body = {"prompt": [1] * 2 * MAX_NODES, "prediction": "[{:" * MAX_NODES}
    assert parse_json(json.dumps(body).encode()) == body
