import pytest

from forerun.text.chat.conversation import render
from forerun.text.template.chat_template import ChatTemplate

LEVELS = ["none", "minimal", "low", "medium", "high", "xhigh"]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{{ reasoning_effort | default('medium') }}", "low low low medium high high"),
        ("{{ reasoning_strength or 'high' }}", "low low low medium high high"),
        ("{{ {'low': 1, 'high': 2, 'max': 3}[reasoning_effort] }}", "1 1 1 2 2 2"),
        (
            "{{ 'short' if reasoning_effort in ('minimal', 'low') else 'long' }}",
            "short short short long long long",
        ),
        (
            "{{ reasoning_effort if reasoning_effort in ('no_think', 'low', 'high') else 1 / 0 }}",
            "no_think low low high high high",
        ),
        ("same", "same same same same same same"),
    ],
)
def test_the_effort_arrives_as_the_nearest_level_that_the_template_knows(source, expected):
    template = ChatTemplate({"default": source}, {})
    messages = [{"role": "user", "content": ""}]
    assert [render(template, messages, {"reasoning_effort": level}) for level in LEVELS] == expected.split()


def test_a_value_of_the_templates_own_stays():
    template = ChatTemplate({"default": "{{ reasoning_effort }}"}, {})
    assert render(template, [{"role": "user", "content": ""}], {"reasoning_effort": "deep"}) == "deep"
