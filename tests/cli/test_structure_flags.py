import json

import pytest
from support import scripted
from support.command import forerun

TOOLS = json.dumps([scripted.WEATHER])


@pytest.fixture(scope="module")
def speaker(tmp_path_factory):
    return scripted.save(tmp_path_factory.mktemp("speaker"))


def test_the_answer_and_calls_go_to_stdout_and_the_thinking_to_stderr(speaker):
    status, out, err = forerun("generate", "Hi", "-m", speaker, "--tools", TOOLS)
    text, call = out.splitlines()
    assert (status, text) == (0, "Let me look it up.")
    assert json.loads(call)["function"] == {"name": "weather", "arguments": '{"city": "Paris"}'}
    assert err.startswith("The user asks about the sky.\n")


def test_a_tool_is_chosen_by_its_name(speaker):
    tools = json.dumps([scripted.WEATHER, {"type": "function", "function": {"name": "wait"}}])
    _, out, _ = forerun("generate", "Hi", "-m", speaker, "--tools", tools, "--tool-choice", "wait")
    assert json.loads(out)["function"] == {"name": "wait", "arguments": "{}"}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_schema_comes_from_a_file_as_windows_saves_it(speaker, tmp_path, encoding):
    (path := tmp_path / "schema.json").write_text('{\r\n"const": ["é"]\r\n}\r\n', encoding)
    assert forerun("generate", "Hi", "-m", speaker, "--schema", path, "--no-thinking")[:2] == (0, '["é"]\n')


@pytest.mark.parametrize(
    ("given", "cause"),
    [("{type: 1}", "is not JSON"), ("gone.json", "cannot read"), ("~gone/a.json", "cannot read")],
)
def test_a_bad_schema_does_not_wait_for_the_model(given, cause):
    status, _, err = forerun("generate", "Hi", "-m", "/nowhere", "--schema", given)
    assert (status, f"--schema {cause}" in err) == (2, True)


def test_in_chat_the_line_after_a_call_is_its_result(tmp_path):
    template = (
        "{% if messages[2] %}{{ raise_exception(messages[2].role ~ messages[2].name ~ messages[2].content "
        "~ messages[1].tool_calls[0].function.arguments.city) }}{% endif %}"
        "{{ tools | tojson }}{{ messages[0].content }}"
    )
    speaker = scripted.save(tmp_path, chat_template=template)
    _, _, err = forerun("chat", speaker, "--tools", TOOLS, stdin=b"Hi\nRain\n")
    assert "the result of weather" in err
    assert "toolweatherRainParis" in err


def test_a_call_that_the_model_broke_off_is_not_blamed_on_a_limit_alone(tmp_path):
    speaker = scripted.save(tmp_path, scripted.CALL[:3])
    assert "ended inside a tool call" in forerun("generate", "Hi", "-m", speaker, "--tools", TOOLS)[2]


def test_choices_and_a_grammars_file_constrain_the_answer(speaker, tmp_path):
    (path := tmp_path / "no.gbnf").write_text('root ::= "no"\r\n')
    for flags in (("--choices", "no", "--choices", "no way"), ("--grammar", path)):
        assert forerun("generate", "Hi", "-m", speaker, *flags)[:2] == (0, "no\n")


@pytest.mark.parametrize("listed", ["yes,no", "yes|no", '["yes", "no"]'])
def test_a_list_in_one_flag_is_not_taken_for_the_only_choice(speaker, listed):
    status, out, err = forerun("generate", "Hi", "-m", speaker, "--choices", listed)
    assert (status, out, "repeat the flag" in err) == (2, "", True)
    assert forerun("generate", "Hi", "-m", speaker, "--choices", listed, "--choices", "no")[0] == 0
