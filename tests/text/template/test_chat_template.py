from datetime import datetime

import pytest

from forerun.errors import ForerunError
from forerun.text.template.chat_template import ChatTemplate
from forerun.text.tokenizer.tokenizer import FileTokenizer

MESSAGES = [
    {"role": "user", "content": "é <b>", "name": None},
    {"role": "assistant", "content": "yes", "reasoning": "hm"},
    {"role": "user", "content": "why"},
]
TOOLS = [{"name": "<é>", "about": 1}]


def render(source, **variables):
    return ChatTemplate({"default": source}, {}).render(MESSAGES, variables)


@pytest.mark.parametrize(
    ("source", "variables", "expected"),
    [
        (
            "{% for m in messages %}\n  {% if m %}\n{{ m.role[0] }}\n  {% endif %}\n{% endfor %}\n",
            {},
            "u\na\nu\n",
        ),
        ("{% for m in messages %}{{ m.content }}{% break %}{% endfor %}", {}, "é <b>"),
        ("{% for m in messages %}{% if loop.first %}{% continue %}{% endif %}x{% endfor %}", {}, "xx"),
        ("{{ tools | tojson }}", {"tools": TOOLS}, '[{"name": "<é>", "about": 1}]'),
        ("{{ [1] | tojson(indent=1) }}{{ [1, 2] | tojson(separators=(';', ':')) }}", {}, "[\n 1\n][1;2]"),
        ("{% set x = 1 %}{% generation %}{% set x = 2 %}{{ x }}{% endgeneration %}{{ x }}", {}, "21"),
        ("{{ bos_token }}{{ eos_token }}{{ pad_token }}", {}, "<s></s>"),
        ("{{ bos_token }}{{ mood }}", {"bos_token": "^", "mood": "calm"}, "^calm"),
        ("{{ add_generation_prompt }} {{ tools }} {{ documents }}", {}, "True None None"),
        ("{{ 'name' in messages[0] }} {{ messages[1].reasoning_content }}", {}, "False hm"),
        (
            "{% set n = namespace(k=0) %}{% for m in messages %}{% set n.k = n.k + 1 %}{% endfor %}{{ n.k }}",
            {},
            "3",
        ),
    ],
)
def test_templates_render_as_in_transformers(make_folder, reference, source, variables, expected):
    folder = make_folder(chat_template=source)
    assert FileTokenizer(folder).chat_template.render(MESSAGES, variables) == expected
    theirs = reference(folder).apply_chat_template
    assert theirs(MESSAGES, tokenize=False, add_generation_prompt=True, **variables) == expected


def test_a_template_can_read_the_date():
    before, year, after = datetime.now().year, int(render("{{ strftime_now('%Y') }}")), datetime.now().year
    assert before <= year <= after


def test_the_template_file_wins_over_the_config(make_folder):
    folder = make_folder(chat_template="config")
    (folder / "chat_template.jinja").write_text("from\nfile\n", "utf-8-sig", newline="\r\n")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "tool_use.jinja").write_text("tools")
    template = FileTokenizer(folder).chat_template
    assert template.render(MESSAGES, {}) == "from\nfile"
    assert template.render(MESSAGES, {"tools": TOOLS}) == "tools"


@pytest.mark.parametrize("name", ["chat_template.json", "processor_config.json"])
def test_a_processors_template_serves_where_the_tokenizer_has_none(make_folder, from_folder, name):
    for own in (None, "own"):
        folder = make_folder(chat_template=own)
        (folder / name).write_text('{"chat_template": "theirs"}')
        assert from_folder(folder).chat_template.render(MESSAGES, {}) == (own or "theirs")


def test_tools_pick_among_named_templates(make_folder):
    named = [{"name": name, "template": name} for name in ("tool_use", "default")]
    template = FileTokenizer(make_folder(chat_template=named)).chat_template
    assert template.render(MESSAGES, {}) == "default"
    assert template.render(MESSAGES, {"tools": TOOLS}) == "tool_use"


def test_named_templates_need_a_default():
    with pytest.raises(ForerunError, match="none is the default"):
        ChatTemplate({"other": "x"}, {}).render(MESSAGES, {})


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ raise_exception('Roles must\\nalternate') }}", "Roles must alternate"),
        ("\n{% for %}", "broken at line 2"),
        ("{{ 1 | nonsense }}", "nonsense"),
        ("{{ 1 / 0 }}", "division by zero"),
        ("{{ messages.pop() }}", "unsafe"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
    ],
)
def test_a_failing_template_gives_one_line(source, cause):
    with pytest.raises(ForerunError, match=rf"\A.*{cause}.*raw=True\.\Z"):
        render(source)


def test_a_variable_cannot_replace_the_messages():
    with pytest.raises(ForerunError, match="'messages'"):
        render("x", messages=[])
