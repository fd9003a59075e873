import numpy as np
import pytest

from forerun.errors import ForerunError
from forerun.text.prompt import encode_prompt
from forerun.text.tokenizer import FileTokenizer

HELLO = {"role": "user", "content": "hi"}


def seen(tokenizer, prompt, *, raw=False, **variables):
    ids = encode_prompt(tokenizer, prompt, raw=raw, template_variables=variables)
    return tokenizer.decode(ids, skip_special_tokens=False)


def test_a_string_is_one_user_message_with_one_start_token(chat):
    assert seen(chat, "hi") == seen(chat, [HELLO]) == "<s>[user]hi</s>>"


def test_a_string_stays_as_it_is_when_raw_or_without_a_template(chat, byte_level):
    assert seen(chat, "hi", raw=True) == seen(byte_level, "hi") == "<s>hi"


def test_a_broken_template_leaves_raw_prompts_working(make_folder):
    assert seen(FileTokenizer(make_folder(chat_template="{% if")), "hi", raw=True) == "<s>hi"


def test_variables_reach_the_template(chat):
    assert seen(chat, "hi", bos_token="^") == "^[user]hi</s>>"


def test_text_parts_are_joined_in_a_copy(chat):
    parts = [{"type": "text", "text": "h"}, {"type": "text", "text": "i"}]
    message = {"role": "user", "content": parts}
    assert seen(chat, [message]) == "<s>[user]hi</s>>"
    assert message["content"] is parts


def test_the_assistant_needs_no_content(chat):
    assert seen(chat, [{"role": "assistant", "content": None, "tool_calls": None}]) == "<s>[assistant]</s>>"


@pytest.mark.parametrize("ids", [[0, 7], (0, 7), [np.int64(0), 7], np.array([0, 7], np.uint16)])
def test_ids_come_back_as_python_integers(chat, ids):
    result = encode_prompt(chat, ids, raw=False, template_variables={})
    assert result == [0, 7]
    assert {type(token) for token in result} == {int}


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        ("", "empty"),
        ([], "empty"),
        (np.array([], int), "empty"),
        (b"hi", "type bytes"),
        (None, "type NoneType"),
        (HELLO, "type dict"),
        ([1, HELLO], "dict and int"),
        ([1, True], "bool and int"),
        ([1.0], "list of float"),
        (["hi"], "list of str"),
        (np.array([[1]]), r"shape \(1, 1\)"),
        (np.array([True]), "array of bool"),
        ([HELLO, {"content": "hi"}], r"messages\[1\] has no role"),
        ([{"role": "user"}], "no text"),
        ([{"role": "user", "content": b"hi"}], "no text"),
        ([{"role": "user", "content": [{"type": "image"}]}], "not text"),
        ([{"role": "user", "content": "\ud800"}], "surrogate"),
    ],
)
def test_a_bad_prompt_is_refused_with_its_cause(chat, prompt, cause):
    with pytest.raises(ForerunError, match=cause):
        seen(chat, prompt)


def test_messages_need_the_template(chat, byte_level):
    with pytest.raises(ForerunError, match="no chat template"):
        seen(byte_level, [HELLO])
    with pytest.raises(ForerunError, match="raw=True"):
        seen(chat, [HELLO], raw=True)


def test_a_prompt_that_renders_to_nothing_is_refused(make_folder):
    with pytest.raises(ForerunError, match="no tokens"):
        seen(FileTokenizer(make_folder(chat_template="{{ '' }}")), [HELLO | {"content": ""}])
