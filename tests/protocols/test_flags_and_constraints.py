import pytest
from support.scripted import WEATHER

from forerun.protocols.settings import over_defaults, request_settings
from forerun.settings.call import checked


@pytest.mark.parametrize(
    ("flags", "body", "expected"),
    [
        ({"regex": "a"}, {}, {"regex": "a"}),
        ({"schema": {}}, {"guided_regex": "a"}, {"regex": "a"}),
        ({"regex": "a"}, {"guided_json": {}}, {"schema": {}}),
        ({"choices": ["a"]}, {"response_format": {"type": "text"}}, {}),
        ({"choices": ["a"]}, {"tools": [WEATHER]}, {"tools": [WEATHER]}),
        ({"tools": [WEATHER], "tool_choice": "required"}, {"regex": "a"}, {"regex": "a"}),
        ({"num_beams": 2}, {"regex": "a"}, {"regex": "a"}),
    ],
)
def test_a_request_overrules_the_flags_that_it_conflicts_with(flags, body, expected):
    assert checked(over_defaults(request_settings(body, "chat"), flags)) == expected
