import json

import numpy as np
import pytest

from forerun.errors import ForerunError
from forerun.text.chat.prompt import encode_continuation, read_prompt
from forerun.text.tokenizer.tokenizer import FileTokenizer

HELLO = {"role": "user", "content": "hi"}


def seen(tokenizer, prompt, *, raw=False, **variables):
    ids = read_prompt(tokenizer, prompt, raw=raw, template_variables=variables).ids
    return tokenizer.decode(ids, skip_special_tokens=False)


def test_a_string_is_one_user_message_with_one_start_token(chat):
    assert seen(chat, "hi") == seen(chat, [HELLO]) == "<s>[user]hi</s>>"


def test_a_string_stays_as_it_is_when_raw_or_without_a_template(chat, byte_level):
    assert seen(chat, "hi", raw=True) == seen(byte_level, "hi") == "<s>hi"


def test_a_raw_text_has_one_start_token_and_an_empty_one_starts_a_document(every_tokenizer):
    tokenizer = every_tokenizer()

    def ids(text):
        return read_prompt(tokenizer, text, raw=True, template_variables={}).ids

    assert ids("<s>a") == ids("a")
    assert ids("<s>") == ids("") == [1]
    assert ids("a<s>").count(1) == 2


@pytest.mark.parametrize(
    ("config", "first"),
    [({}, "<s>"), ({"bos_token": None}, "</s>"), ({"pad_token": "<|endoftext|>"}, "<|endoftext|>")],
)
def test_without_a_start_token_a_document_follows_what_parts_documents(
    make_folder, from_folder, config, first
):
    path = make_folder(**config) / "tokenizer.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()) | {"post_processor": None}))
    assert seen(from_folder(path.parent), "", raw=True) == first


@pytest.mark.parametrize(
    ("start", "rest"), [("d", "ab"), ("d", " ab"), ("d\n", "a"), ("", "ab"), ("d</s>", "ab"), ("d", "</s>a")]
)
def test_a_continuation_has_the_ids_that_it_has_in_the_whole_text(every_tokenizer, start, rest):
    tokenizer = every_tokenizer()
    prompt = read_prompt(tokenizer, start, raw=True, template_variables={}).ids
    ids = encode_continuation(tokenizer, prompt, rest, is_chat=False, template_variables={})
    assert prompt + ids == tokenizer.encode(start + rest, add_special_tokens=True)


def test_a_scored_reply_gets_the_space_that_its_template_writes_before_it(every_tokenizer):
    tokenizer = every_tokenizer(
        "{% for m in messages %}{{ ' ' if not loop.first }}{{ m.content }}:{% endfor %}"
    )
    prompt = read_prompt(tokenizer, "d", raw=False, template_variables={}).ids
    for reply in ("ab", " ab"):
        ids = encode_continuation(tokenizer, prompt, reply, is_chat=True, template_variables={})
        assert tokenizer.decode(prompt + ids, skip_special_tokens=True).endswith("d: ab")


THINKING = (
    "{% for m in messages %}[{{ m.role }}]{% if m.role == 'assistant' and '</think>' not in m.content %}"
    "<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content | trim }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]<think>{% endif %}"
)


@pytest.mark.parametrize(
    ("last", "begun"),
    [
        ({"content": "It is "}, "<think></think>It is"),
        ({"content": ""}, "<think></think>"),
        ({"content": "hi</s>"}, "<think></think>hi</s>"),
        ({"content": "It", "reasoning_content": "Hm."}, "<think>Hm.</think>It"),
        ({"content": "<think>Hm.</think>It"}, "<think>Hm.</think>It"),
        ({"content": "<think>Hm"}, "<think>Hm"),
    ],
)
def test_a_continued_message_is_left_open(every_tokenizer, last, begun):
    tokenizer, variables = every_tokenizer(THINKING), {"continue_final_message": True}
    read = read_prompt(
        tokenizer, [HELLO, {"role": "assistant", **last}], raw=False, template_variables=variables
    )
    assert read.begun == begun
    assert tokenizer.decode(read.ids, skip_special_tokens=False).endswith(f"[assistant]{begun}")
    assert read.ids.count(2) == 1


def test_a_continued_message_keeps_the_reasoning_that_its_template_drops(chat):
    messages = [HELLO, {"role": "assistant", "content": "It", "reasoning": "Hm."}]
    assert seen(chat, messages, continue_final_message=True).endswith("[assistant]<think>\nHm.\n</think>It")


def test_the_header_of_a_new_turn_can_be_left_out(make_folder):
    tokenizer = FileTokenizer(make_folder(chat_template=THINKING))
    assert seen(tokenizer, "hi", add_generation_prompt=False) == "[user]hi</s>"
    assert seen(tokenizer, "hi", add_generation_prompt=None) == "[user]hi</s>[assistant]<think>"


@pytest.mark.parametrize(
    ("prompt", "settings", "cause"),
    [
        ("hi", {"continue_final_message": True}, "last message of the assistant"),
        (
            [HELLO | {"role": "assistant"}],
            {"continue_final_message": True, "add_generation_prompt": True},
            "exclude each other",
        ),
        ("hi", {"add_generation_prompt": "false"}, "add_generation_prompt"),
        ("hi", {"documents": ["a"], "raw": True}, "documents"),
    ],
)
def test_a_setting_that_the_prompt_cannot_honour_is_refused(chat, prompt, settings, cause):
    with pytest.raises(ForerunError, match=cause):
        seen(chat, prompt, **settings)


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
    result = read_prompt(chat, ids, raw=False, template_variables={}).ids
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
