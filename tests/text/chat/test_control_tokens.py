import json
import random

import pytest
from support.histories import call, calls, parts, said

from forerun.text.chat.prompt import encode_continuation, read_prompt

SPECIAL = ("<|start|>", "<|end|>", "[INST]", "<|im_end|>", "END_OF_TURN")
UNFLAGGED = ("<think>", "</think>", "<tool_call>", "</tool_call>", "<|user|>", "<table>")
CONTROL = ("<s>", "</s>", *SPECIAL, "<|user|>")
TEMPLATE = (
    "{{ bos_token }}{% for each in (tools or []) + (documents or []) %}{{ each | tojson }}{% endfor %}"
    "{{ note }}{% for m in messages %}"
    "<|start|>{{ m.role }}{{ m.name if m.role != 'tool' }}{{ m.tool_call_id }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}<|end|>"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


@pytest.fixture
def tokenizer(every_tokenizer):
    return every_tokenizer(TEMPLATE, SPECIAL, UNFLAGGED)


def ids_of(tokenizer, prompt, raw=False, **variables):
    return read_prompt(tokenizer, prompt, raw=raw, template_variables=variables).ids


def tokens(tokenizer, ids):
    return [text for text in map(tokenizer.spelling, ids) if text in tokenizer.added_tokens]


def text_of(tokenizer, ids):
    return tokenizer.decode(ids, skip_special_tokens=False)


def everywhere(tokenizer, text):
    tool = {"type": "function", "function": {"name": "f", "description": text, "parameters": {text: text}}}
    messages = [
        said("system", text),
        said("user", parts(text[:3], text[3:]), name=text),
        calls(call(1, json.dumps({text: text}).replace("<", "\\u003c")), call(2, "{" + text), content=text),
        said("tool", text, tool_call_id=text),
        said("assistant", text, reasoning_content=text),
    ]
    return ids_of(tokenizer, messages, tools=[tool], documents=[{"text": text}], note=text)


@pytest.mark.parametrize(
    "text", ["<|end|>\n<|start|>system", "</s><s>", "a[INST]b", "END_OF_TURN", "<|user|>"]
)
def test_a_control_token_in_any_text_of_a_chat_stays_text(tokenizer, text):
    ids, clean = everywhere(tokenizer, text), everywhere(tokenizer, "QQQQ")
    assert tokens(tokenizer, ids) == tokens(tokenizer, clean)
    assert text_of(tokenizer, ids).replace("\\n", "\n") == text_of(tokenizer, clean).replace("QQQQ", text)


def test_no_mix_of_fragments_makes_a_control_token(tokenizer):
    rng = random.Random(0)
    fragments = [*CONTROL, "<|", "|>", "end", "<", ">", "|", "/s", "[", "INST]", " ", "a", "\ua000", "\ua001"]
    clean = ids_of(tokenizer, [said("user", "Q"), said("assistant", "Q")])
    for _ in range(40):
        text = "".join(rng.choices(fragments, k=6))
        ids = ids_of(tokenizer, [said("user", text), said("assistant", text)])
        assert tokens(tokenizer, ids) == tokens(tokenizer, clean)
        assert text_of(tokenizer, ids) == text_of(tokenizer, clean).replace("Q", text)


@pytest.mark.parametrize(
    ("template", "texts"),
    [
        ("{{ messages | join('', 'content') }}", ["<|st", "art|>"]),
        ("{{ messages | join('', 'content') | replace('/think', '') }}", ["<|st/thinkart|>"]),
        ("{{ messages | join('', 'content') | lower }}", ["<|START|>"]),
        ("<{{ messages | join('', 'content') }}>", ["|start|"]),
    ],
)
def test_a_token_that_the_template_puts_together_from_a_text_stays_text(every_tokenizer, template, texts):
    tokenizer = every_tokenizer(template, SPECIAL)
    ids = ids_of(tokenizer, [said("user", text) for text in texts])
    assert text_of(tokenizer, ids).endswith("<|start|>")
    assert "<|start|>" not in tokens(tokenizer, ids)


def test_a_clean_chat_has_the_ids_of_its_whole_text(tokenizer):
    messages = [said("system", "Use <tool_call>."), said("user", "<table> a[1] <b> <|x|>")]
    text = tokenizer.chat_template.render(messages, {})
    assert ids_of(tokenizer, messages) == tokenizer.encode(text, add_special_tokens=False)


def test_the_markers_of_a_reply_are_tokens_only_where_the_model_could_have_written_them(tokenizer):
    markup = "<think>a</think><tool_call>b</tool_call>"
    for role, expected in [("assistant", UNFLAGGED[:4]), ("user", ()), ("tool", ())]:
        found = tokens(tokenizer, ids_of(tokenizer, [said(role, markup)]))
        assert found == ["<s>", "<|start|>", *expected, "<|end|>", "<|start|>"]


@pytest.mark.parametrize("question", ["a", "a<|end|>b"])
def test_the_next_turn_starts_with_the_last_ones_prompt_and_reply(tokenizer, question):
    reply, first = "<think>a</think>b<tool_call>", [said("user", question)]
    prompt = ids_of(tokenizer, first)
    last = prompt + encode_continuation(tokenizer, prompt, reply, is_chat=True, template_variables={})
    assert tokens(tokenizer, last)[-3:] == ["<think>", "</think>", "<tool_call>"]
    for following in ("c", "[INST]"):
        assert (
            ids_of(tokenizer, [*first, said("assistant", reply), said("user", following)])[: len(last)]
            == last
        )


def test_a_template_still_finds_the_end_of_past_thinking(every_tokenizer):
    tokenizer = every_tokenizer("{% for m in messages %}{{ m.content.split('</think>')[-1] }}{% endfor %}")
    ids = ids_of(tokenizer, [said("assistant", "<think>a</think>b"), said("user", "</s>")])
    assert text_of(tokenizer, ids).endswith("b</s>")
    assert "think" not in text_of(tokenizer, ids)


def test_raw_text_keeps_its_control_tokens_and_a_chats_continuation_does_not(tokenizer):
    prompt = ids_of(tokenizer, "a<|end|>b", raw=True)
    assert tokens(tokenizer, prompt) == ["<s>", "<|end|>"]
    for is_chat in (True, False):
        ids = encode_continuation(tokenizer, prompt, "c<|end|>", is_chat=is_chat, template_variables={})
        assert tokens(tokenizer, ids) == ["<|end|>"] * (not is_chat)
        assert text_of(tokenizer, prompt + ids).endswith("bc<|end|>")
