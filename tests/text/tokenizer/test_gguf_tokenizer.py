import json
import random
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from tokenizers.pre_tokenizers import ByteLevel

from forerun.errors import ForerunError
from forerun.text.chat.prompt import read_prompt
from forerun.text.grammar.lark import Wanted, lark
from forerun.text.grammar.matcher import Grammar, Vocabulary
from forerun.text.parsing.model_format import response_format
from forerun.text.reply_text import ReplyText
from forerun.text.tokenizer.gguf import gguf_tokenizer

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
ADDED = {"<unk>": UNKNOWN, "<s>": CONTROL, "</s>": CONTROL, "<think>": USER_DEFINED}
BYTES = {f"<0x{byte:02X}>": BYTE for byte in range(256)}
LETTERS = dict.fromkeys(sorted(ByteLevel.alphabet()), NORMAL)


def metadata(model, types, **fields):
    fields = {"model": model, "tokens": [*types], "token_type": [*types.values()]} | fields
    fields = {"bos_token_id": 1, "eos_token_id": 2} | fields
    return {f"tokenizer.ggml.{key}": value for key, value in fields.items() if value is not None}


def sentencepiece(scores=None, extra=None, **fields):
    scores = dict.fromkeys("▁abc>", -9.0) | (scores or {"ab": -2.0, "▁a": -3.0, "abc": -4.0})
    types = ADDED | BYTES | dict.fromkeys(scores, NORMAL) | (extra or {})
    return metadata("llama", types, scores=[scores.get(text, 0.0) for text in types], **fields)


def byte_level(pairs=("a b", "ab c", "Ġ a", "Ġ ð"), extra=None, **fields):
    types = ADDED | LETTERS | {pair.replace(" ", ""): NORMAL for pair in pairs} | (extra or {})
    return metadata("gpt2", types, **{"pre": "qwen2", "merges": [*pairs]} | fields)


def gemma4(extra=None, **fields):
    pairs = ["a \n", "\n \n", "▁ a", "a b"]
    pieces = dict.fromkeys([*"▁ab\n", *(pair.replace(" ", "") for pair in pairs)], NORMAL)
    return metadata("gemma4", ADDED | BYTES | pieces | (extra or {}), merges=pairs, **fields)


def build(fields):
    return gguf_tokenizer(fields, Path("model.gguf"))


def cut(fields, text, add_special_tokens=False):
    tokenizer = build(fields)
    return [*map(tokenizer.spelling, tokenizer.encode(text, add_special_tokens=add_special_tokens))]


every_kind = pytest.mark.parametrize("kind", [sentencepiece, byte_level, gemma4])


def test_googles_own_gemma_3_gets_no_leading_space_and_its_turns_whole():
    fields = sentencepiece(extra={"<start_of_turn>": NORMAL}) | {"general.architecture": "gemma3"}
    assert cut(fields, "ab<start_of_turn>ab") == ["ab", "<start_of_turn>", "ab"]


SAMPLE = "I'M aB 1234/\n/  5x\u0301+-"


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("default", "I|'|M| aB| |123|4|/|\n|/| | |5|x|\u0301|+-"),
        ("gpt-2", "I|'|M| aB| 1234|/|\n|/| | 5|x|\u0301+-"),
        ("smollm", "I|'|M| aB| |1|2|3|4|/|\n|/|  |5|x|\u0301+-"),
        ("llama-bpe", "I|'M| aB| |123|4|/\n|/| | |5|x|\u0301+-"),
        ("smaug-bpe", "I|'M| aB| |123|4|/\n|/| | |5|x|\u0301+-"),
        ("qwen2", "I|'M| aB| |1|2|3|4|/\n|/| | |5|x|\u0301+-"),
        ("deepseek-r1-qwen", "I|'M| aB| |1|2|3|4|/\n|/| | |5|x|\u0301+-"),
        ("qwen35", "I|'M| aB| |1|2|3|4|/\n|/| | |5|x\u0301|+-"),
        ("gpt-4o", "I'M| a|B| |123|4|/\n/| | |5|x\u0301|+-"),
        ("tekken", "I|'M| a|B| |1|2|3|4|/\n/| | |5|x\u0301|+-"),
    ],
)
def test_each_pre_tokenizer_cuts_its_own_words(pre, words):
    [(text, _)] = ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str(SAMPLE)
    # Every part of the text is a token, so only the pre-tokenizer parts it.
    parts = [text[start:end] for end in range(len(text) + 1) for start in range(end)]
    tokenizer = build(
        byte_level([f"{part[:i]} {part[i:]}" for part in parts for i in range(1, len(part))], pre=pre)
    )
    ids = tokenizer.encode(SAMPLE, add_special_tokens=False)
    assert "|".join(tokenizer.decode([token], skip_special_tokens=False) for token in ids) == words


@pytest.mark.parametrize(("pre", "pieces"), [("llama-bpe", "cab"), ("tekken", "cab"), ("smaug-bpe", "c ab")])
def test_some_vocabularies_take_a_word_that_no_merge_makes(pre, pieces):
    assert cut(byte_level(extra={"cab": NORMAL}, pre=pre), "cab") == pieces.split()


@pytest.mark.parametrize(("pre", "same"), [("qwen2", True), ("qwen35", True), ("llama-bpe", False)])
def test_qwen_reads_a_letter_and_its_accent_as_one_character(pre, same):
    assert (cut(byte_level(pre=pre), "e\u0301") == cut(byte_level(pre=pre), "é")) == same


@pytest.mark.parametrize("pre", ["tekken", "pixtral", "llama-bpe"])
def test_mistrals_vocabulary_is_cut_as_tekken_whatever_the_file_names(pre):
    fields = byte_level(["h e", "T he", "' The", "' T", "1 2"], pre=pre)
    fields["tokenizer.ggml.tokens"][3] = "[INST]"
    assert cut(fields, "'The'12") == ["'The", "'", "1", "2"]


@pytest.mark.parametrize(("token", "pieces"), [("<|start_of_role|>", "a Ġ Ġ 1"), ("<|other|>", "a ĠĠ 1")])
def test_granite_3_is_cut_as_by_its_own_tokenizer_and_not_as_starcoder(token, pieces):
    assert cut(byte_level(["Ġ Ġ"], {token: CONTROL}, pre="refact"), "a  1") == pieces.split()


def test_mistrals_sentencepiece_gets_one_space_after_a_control_token():
    assert cut(sentencepiece(extra={"[INST]": CONTROL}), "[INST] a") == ["[INST]", "▁a"]


def test_phi_3s_control_tokens_take_the_line_break_after_them():
    fields = sentencepiece(extra={"<|user|>": CONTROL}) | {"general.architecture": "phi3"}
    assert cut(fields, "<|user|>\na") == ["<|user|>", "▁a"]


def test_a_repeated_merge_keeps_its_first_rank():
    assert cut(byte_level(["b c", "a b", "b c"]), "abc") == ["a", "bc"]


def test_a_byte_without_a_token_still_parts_its_neighbours():
    assert cut(byte_level(["! !"], {"Ą": UNUSED}), "!\x04! !!") == ["!", "!", "Ġ", "!!"]


@pytest.mark.parametrize(
    ("scores", "text", "pieces"),
    [
        ({"ab": -2.0, "bc": -1.0}, "abc", "a bc"),
        ({"ab": -1.0, "bc": -2.0}, "abc", "ab c"),
        ({"ab": -1.0, "bc": -1.0, "ca": -1.0}, "abc bca cab", "ab c ▁ bc a ▁ ca b"),
        ({"▁▁": -1e9, "▁▁▁": -1e9, "▁a": -1}, "      a", "▁▁▁ ▁▁ ▁a"),
        ({"abc": -1.0}, "abc", "a b c"),
        ({">▁": -1.0, "▁a": -2.0}, "> a a", ">▁ a ▁a"),
        ({"ab": -1.0}, "aéb\n", "a <0xC3> <0xA9> b <0x0A>"),
    ],
)
def test_sentencepiece_joins_the_best_pair_and_the_leftmost_of_equals(scores, text, pieces):
    assert cut(sentencepiece(scores, add_space_prefix=False), text) == pieces.split()


def test_sentencepiece_holds_on_to_no_text_without_spaces():
    tokenizer = build(sentencepiece())
    tracemalloc.start()
    for length in range(500, 520):
        tokenizer.encode("c" * length, add_special_tokens=False)
    held = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/scored_merges.py")])
    tracemalloc.stop()
    lists = [trace.size for trace in held.traces if trace.size > 500]
    assert lists == []


def test_sentencepiece_puts_a_space_first_and_after_each_added_token():
    assert cut(sentencepiece(), "a<s>a<think> a</s>") == ["▁a", "<s>", "▁a", "<think>", "▁", "▁a", "</s>"]


def test_runs_of_spaces_and_newlines_may_be_added_tokens():
    fields = sentencepiece({"a\n": -1.0}, {"  ": USER_DEFINED, "\n": USER_DEFINED}, add_space_prefix=False)
    assert cut(fields, "a\n   b") == ["a", "\n", "  ", "▁", "b"]


def test_gemma4_merges_within_lines():
    assert cut(gemma4(), "ab a\n\né") == ["ab", "▁a", "\n\n", "<0xC3>", "<0xA9>"]


@pytest.mark.parametrize(
    ("fields", "pieces"),
    [
        (sentencepiece(), ["<s>"]),
        (sentencepiece(bos_token_id=None, eos_token_id=None, add_eos_token=True), ["<s>", "</s>"]),
        (sentencepiece(add_bos_token=False), []),
        (byte_level(), []),
        (byte_level(add_bos_token=True), ["<s>"]),
        (byte_level(pre="llama-bpe"), ["<s>"]),
        (byte_level(pre="tekken", add_bos_token=False), []),
        (gemma4(add_bos_token=False), ["<s>"]),
    ],
)
def test_the_file_or_its_family_says_what_surrounds_a_text(fields, pieces):
    assert (cut(fields, "", add_special_tokens=True), cut(fields, "")) == (pieces, [])


@pytest.mark.parametrize(
    ("start", "adds", "count"),
    [("{{ bos_token }}", True, 1), ("", True, 1), ("{{ bos_token }}", False, 1), ("", False, 0)],
)
def test_a_chat_starts_with_one_bos_at_most(start, adds, count):
    template = {"tokenizer.chat_template": start + "{{ messages[0].content + eos_token }}"}
    tokenizer = build(sentencepiece(add_bos_token=adds) | template)
    ids = read_prompt(tokenizer, "a", raw=False, template_variables={}).ids
    assert [*map(tokenizer.spelling, ids)] == ["<s>"] * count + ["▁a", "</s>"]


def test_a_request_with_tools_takes_the_template_named_for_it():
    templates = {"tokenizer.chat_template": "plain", "tokenizer.chat_template.tool_use": "tools"}
    chat = build(byte_level() | templates | {"tokenizer.chat_templates": ["tool_use"]}).chat_template
    assert (chat.render([], {}), chat.render([], {"tools": []})) == ("plain", "tools")
    assert build(byte_level() | {"tokenizer.chat_template": ""}).chat_template is None


def test_ends_are_the_declared_tokens_and_the_known_ones_whatever_their_type():
    extra = {"<|endoftext|>": CONTROL, "<|im_end|>": NORMAL, "<|im_start|>": CONTROL}
    tokenizer = build(byte_level(extra=extra, eos_token_id=0, eot_token_id=3, eom_token_id=4))
    ends = {"<unk>", "<think>", "!", "</s>", "<|endoftext|>", "<|im_end|>"}
    assert {*map(tokenizer.spelling, tokenizer.end_token_ids)} == ends
    assert tokenizer.encode("<|im_end|>", add_special_tokens=False)[0] in tokenizer.special_token_ids


def test_the_html_tag_that_looks_like_an_end_is_text():
    tokenizer = build(byte_level(extra={"</s>": NORMAL}, eos_token_id=1))
    assert [*map(tokenizer.spelling, tokenizer.encode("</s>", add_special_tokens=False))] == [*"</s>"]
    assert (tokenizer.decode([2], skip_special_tokens=True), tokenizer.end_token_ids) == ("</s>", {1})


@every_kind
def test_tags_survive_decoding_and_fillers_are_nothing(kind):
    tokenizer = build(kind(extra={"[PAD1]": UNUSED, "": NORMAL, "<late>": USER_DEFINED}))
    [late] = tokenizer.encode("<late>", add_special_tokens=False)
    assert late == len(kind()["tokenizer.ggml.tokens"]) + 2
    assert tokenizer.decode([1, 3, late - 2, late - 1, late, 2], skip_special_tokens=True) == "<think><late>"
    assert tokenizer.spelling(late - 2) is None


@every_kind
def test_text_comes_back_whole_and_streamed(kind):
    tokenizer, rng = build(kind()), random.Random(0)
    for _ in range(40):
        text = "".join(rng.choices([*"abc  \n\t1é語🙂\u0316", "abc"], k=rng.randrange(12)))
        ids = tokenizer.encode(text, add_special_tokens=True)
        assert tokenizer.decode(ids, skip_special_tokens=True) == text
        assert "".join(map(ReplyText(tokenizer, [], []).push, ids)) == text


@every_kind
def test_a_grammar_leads_to_valid_json(kind):
    fields = kind(extra={"[PAD1]": UNUSED})
    tokenizer, rng, reply = build(fields), np.random.default_rng(0), []
    vocabulary = Vocabulary(tokenizer, len(fields["tokenizer.ggml.tokens"]), {2}, frozenset())
    wanted = Wanted({"const": ["abc é語 </s> a"]}, [], False, False, None)
    grammar = Grammar(vocabulary, lark(wanted, response_format(None, None), set()))
    while 2 not in reply:
        reply.append(int(rng.choice(np.flatnonzero(grammar.allowed(reply)))))
    assert json.loads("".join(map(ReplyText(tokenizer, [], []).push, reply))) == ["abc é語 </s> a"]


def test_what_llama_cpp_lets_pass_is_taken():
    fields = sentencepiece(unknown_token_id=2**32 - 1, padding_token_id=-1, token_type=None, pre="any")
    del fields["tokenizer.ggml.scores"]
    assert cut(fields, "<s>ab</s>") == ["<s>", "▁a", "b", "</s>"]
    assert build(fields).special_token_ids == {1, 2}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model": None}, "holds no tokenizer"),
        ({"model": "bert"}, "tokenizer model 'bert'"),
        ({"model": ["gpt2"]}, "model has type list"),
        ({"pre": "new\nkind"}, r"pre-tokenizer 'new\\nkind'.*qwen2"),
        ({"pre": None}, "names no pre-tokenizer"),
        ({"tokens": None}, "tokens is missing"),
        ({"tokens": []}, "holds no token"),
        ({"tokens": ["a", 1]}, "tokens must be a list of str"),
        ({"tokens": ["a", "b", "a"]}, "'a' more than once"),
        ({"tokens": ["a", "b", "\ud800"], "merges": []}, "malformed"),
        ({"token_type": [1]}, "token_type has 1 entries for 264 tokens"),
        ({"merges": None}, "merges is missing"),
        ({"merges": "a b"}, "merges must be a list"),
        ({"merges": ["a zz"]}, "'a zz'"),
        ({"merges": ["b a"]}, "'b a'"),
        ({"merges": ["<think> <think>"]}, "'<think> <think>'"),
        ({"merges": ["ab"]}, "'ab'"),
        ({"eos_token_id": 264}, "eos_token_id is 264"),
        ({"eot_token_id": -1}, "eot_token_id is -1"),
        ({"bos_token_id": True}, "bos_token_id has type bool"),
        ({"bos_token_id": None, "add_bos_token": True}, "bos_token_id, which is missing"),
        ({"add_eos_token": "yes"}, "add_eos_token has type str"),
        ({"model": "llama", "scores": [0.0]}, "scores has 1 entries"),
        ({"model": "llama", "scores": ["0"]}, "scores must be a list of float"),
    ],
)
def test_a_bad_field_is_refused_in_one_line(changes, cause):
    fields = byte_level() | {f"tokenizer.ggml.{key}": value for key, value in changes.items()}
    with pytest.raises(ForerunError, match=rf"\Amodel\.gguf .*{cause}.*\. [A-Z].*\.\Z"):
        build({key: value for key, value in fields.items() if value is not None})
