import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from forerun.frontend.inputs import Input
from forerun.frontend.job import Job
from forerun.protocols.completions.logprobs import Logprobs, Offsets
from forerun.settings.call import resolve_options
from forerun.text.reply_text import ReplyText
from forerun.text.tokenizer.tokenizer import FileTokenizer

quick = settings(derandomize=True, database=None, deadline=None, max_examples=200)
LETTERS = "abc \né語😀"


def stream(tokenizer, spellings, *, prompt=("d",), stop=()):
    """The piece for each token and then the one from `finish`, and whether the reply stopped."""
    vocabulary = tokenizer.vocabulary()
    reply = ReplyText(tokenizer, [vocabulary[spelling] for spelling in prompt], stop)
    pieces = [*(reply.push(vocabulary[spelling]) for spelling in spellings), reply.finish()]
    assert "".join(pieces) == reply.text
    return pieces, reply.stopped


def fallback(character):
    return [f"<0x{byte:02X}>" for byte in character.encode()]


def test_a_character_comes_out_with_its_last_byte(byte_level, byte_fallback):
    assert stream(byte_level, ["Ġð", "Ł", "ĺ", "Ģ"])[0] == [" ", "", "", "😀", ""]
    assert stream(byte_fallback, fallback("語語"))[0] == ["", "", "語", "", "", "語", ""]


def test_an_unfinished_character_is_dropped_but_not_the_text_before_it(byte_level, byte_fallback):
    assert stream(byte_level, ["bè", "ª"])[0] == ["b", "", ""]
    assert "".join(stream(byte_fallback, fallback("語😀")[:-1])[0]) == "語"


def test_the_reply_may_finish_the_prompts_last_character(byte_fallback):
    *start, last = fallback("😀")
    assert stream(byte_fallback, [last, "▁a"], prompt=["a", *start])[0] == ["😀", " a", ""]


def test_a_replacement_character_that_the_model_wrote_is_kept(byte_fallback):
    assert "".join(stream(byte_fallback, fallback("\ufffd"))[0]) == "\ufffd"


def test_a_stray_byte_spoils_only_itself(byte_fallback):
    assert "".join(stream(byte_fallback, [*fallback("語"), "<0x80>", "<0x0A>"])[0]) == "語\ufffd\n"


@pytest.mark.parametrize(
    ("prompt", "text"), [([], "a"), (["<s>"], "a"), (["b"], " a"), (["b", *["</s>"] * 9], " a")]
)
def test_the_leading_space_depends_on_the_prompt(byte_fallback, prompt, text):
    assert stream(byte_fallback, ["▁a", "▁a"], prompt=prompt)[0] == [text, " a", ""]


def test_ids_beyond_the_vocabulary_add_nothing(byte_fallback):
    word = byte_fallback.vocabulary()["▁a"]
    reply = ReplyText(byte_fallback, [word, 10**6], [])
    assert [reply.push(token) for token in (10**6, word)] == ["", " a"]


@pytest.mark.parametrize(
    ("spellings", "stop", "pieces", "stopped"),
    [
        (["abc", "d"], ["b"], ["a", "", ""], True),
        (["abc", "ab"], ["ca"], ["ab", "", ""], True),
        (["abc"], ["b", "abc"], ["", ""], True),
        (["a", "b", "c"], ["abc", "b"], ["", "a", "", ""], True),
        (["a", "a", "a", "b"], ["aab"], ["", "", "a", "", ""], True),
        (["ab", "d"], ["bc"], ["a", "bd", ""], False),
        (["ab"], ["bc"], ["a", "b"], False),
        (["a"], ["da"], ["a", ""], False),
        (["a", "</s>", "b"], [], ["a", "", "b", ""], False),
        (["a", "</s>", "b"], ["</s>"], ["a", "", "", ""], True),
        (["a", "</s>", "b"], ["s>b"], ["a", "", "", ""], True),
        (["a", "</s>", "b"], ["a</s>c"], ["", "", "ab", ""], False),
        (["a", "</s>", "b"], ["ab"], ["", "a", "b", ""], False),
        (list("</s>"), [], [*"</s>", ""], False),
    ],
)
def test_text_is_held_only_while_it_may_start_a_stop_string(byte_level, spellings, stop, pieces, stopped):
    assert stream(byte_level, spellings, stop=stop) == (pieces, stopped)


def test_a_stop_string_matches_in_a_token_that_ends_inside_a_character(byte_level):
    reply = ReplyText(byte_level, [], ["b"])
    assert reply.push(byte_level.vocabulary()["bè"]) == ""
    assert reply.stopped


@quick
@given(
    text=st.text(LETTERS, max_size=30), stop=st.lists(st.text(LETTERS, min_size=1, max_size=3), max_size=3)
)
def test_the_text_ends_before_the_first_stop_string(either, text, stop):
    first, *rest = either.encode("d" + text, add_special_tokens=False)
    reply = ReplyText(either, [], stop)
    for token in (first, *rest):
        reply.push(token)
    reply.finish()
    whole = "d" + text
    starts = [whole.index(string) for string in stop if string in whole]
    assert reply.stopped == bool(starts)
    assert reply.text in [whole[:start] for start in starts or [None]]
    assert not any(string in reply.text for string in stop)


@quick
@given(st.lists(st.integers(0, 270), max_size=30))
def test_any_byte_level_tokens_give_what_decoding_them_at_once_gives(byte_level, ids):
    ids = [*ids, byte_level.vocabulary()["a"]]
    assert "".join(map(ReplyText(byte_level, [], []).push, ids)) == byte_level.decode(
        ids, skip_special_tokens=True
    )


@pytest.mark.parametrize("spelling", ["▁a", "<0x80>", "<0xF0>", "</s>"])
def test_work_for_a_token_does_not_grow_with_the_reply(byte_fallback, monkeypatch, spelling):
    lengths = [0]

    def decode(self, ids, original=FileTokenizer.decode, **options):
        lengths.append(len(ids))
        return original(self, ids, **options)

    monkeypatch.setattr(FileTokenizer, "decode", decode)
    stream(byte_fallback, [spelling] * 500, prompt=["a"] * 500, stop=[" a b"])
    assert max(lengths) <= 2
    assert len(lengths) < 4 * 500


@pytest.mark.parametrize(
    ("prompt", "reply", "offsets"),
    [
        ("", ["▁a", "</s>", "▁a"], [0, 0, 1, 1]),
        ("a</s>b", ["<0x80>", "a"], [0, 0, 1, 5, 5, 6, 7]),
        ("é", ["<0xE8>", "a", *fallback("語"), "b"], [0, 0, 0, 1, 2, 3, 4, 4, 4]),
    ],
)
def test_offsets_follow_the_text_and_not_the_tokens_spellings(byte_fallback, prompt, reply, offsets):
    ids, logprobs = byte_fallback.encode(prompt, add_special_tokens=True), Logprobs(byte_fallback)
    echoed = logprobs.in_prompt(prompt, ids)
    job = Job(Input(ids), resolve_options({}, {}, len(byte_fallback.vocabulary())), len(reply))
    found = Offsets(byte_fallback, prompt, job, echoed)
    assert list(map(found.of, [*ids, *map(byte_fallback.vocabulary().get, reply)])) == offsets
